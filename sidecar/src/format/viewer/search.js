// The frames that a search finds, among the stacks that are on show.
import { Weights } from './paths.js';

/** @typedef {import('./paths.js').FrameNode} FrameNode */

/**
 * A name is found by a part of it as it is, or by a regular expression. A search without capitals ignores case.
 * @param {string} text
 * @returns {(name: string) => boolean}
 */
function matcher(text) {
  const isExact = /[A-Z]/.test(text);
  // As it is copied from folded text.
  const plain = text.trim().replace(/_\[\w\]$/, '') || text;
  /** @param {string} name */
  const holds = (name) => (isExact ? name : name.toLowerCase()).includes(plain);
  try {
    const pattern = new RegExp(text, isExact ? '' : 'i');
    return (name) => holds(name) || pattern.test(name);
  } catch {
    return holds;
  }
}

/**
 * The search that finds just this name.
 * @param {string} name
 */
export function exactly(name) {
  return `^${name.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')}$`;
}

export class Search {
  /** @type {Map<FrameNode, number>} */
  below = new Map();
  /** @type {?{path: number, depth: number, weight: number}[]} */
  known = null;
  /** Of the place that was stepped to last. */
  position = -1;

  /**
   * @param {import('./paths.js').Paths} paths
   * @param {string} text
   */
  constructor(paths, text) {
    const { labels, labelOf } = paths.model;
    const test = matcher(text);
    this.paths = paths;
    this.text = text;
    /** By label. */
    this.matches = Uint8Array.from(labels, ({ name }) => Number(test(name)));
    /** By path, the depth of its deepest match, or 0. */
    this.deepest = Int32Array.from(paths.weights, (_, path) => {
      let depth = paths.depth(path);
      while (depth > 0 && !this.matches[labelOf[paths.frameAt(path, depth - 1)]]) depth--;
      return depth;
    });
  }

  /**
   * The weight of a node's stacks that have a match. None counts twice.
   * @param {FrameNode} node
   */
  weightIn(node) {
    const sum = new Weights();
    for (const path of node.members) {
      if (this.deepest[path] > 0) sum.add(this.paths, path);
    }
    return sum;
  }

  /**
   * The part of a node that leads on to a match.
   * @param {FrameNode} node
   */
  partBelow(node) {
    let sum = this.below.get(node);
    if (sum === undefined) {
      sum = node.members.reduce((rest, path) => rest + (this.deepest[path] > node.depth ? this.paths.weights[path] : 0), 0);
      this.below.set(node, sum);
    }
    return sum / (node.both || 1);
  }

  /** The first match of each branch of the graph, greatest first. Branches are told apart by a hash. */
  places() {
    if (this.known) return this.known;
    const { paths, matches } = this;
    /** @type {Map<number, {path: number, depth: number, weight: number}>} */
    const found = new Map();
    for (const path of paths.root.members.filter((member) => this.deepest[member] > 0)) {
      let [depth, low, high, label] = [0, 0, 0, -1];
      while (!matches[label]) {
        label = paths.model.labelOf[paths.frameAt(path, depth++)];
        low = (Math.imul(low, 0x01000193) + label + 1) >>> 0;
        high = (high * 8191 + label + 1) % 2097143;
      }
      const place = found.get(high * 2 ** 32 + low) ?? { path, depth, weight: 0 };
      place.weight += paths.weights[path];
      found.set(high * 2 ** 32 + low, place);
    }
    this.known = [...found.values()].sort((a, b) => b.weight - a.weight);
    return this.known;
  }

  /**
   * Goes on to the next match, or back.
   * @param {-1 | 1} direction
   */
  step(direction) {
    const { paths } = this;
    const { length } = this.places();
    if (length === 0) return null;
    this.position = (Math.max(this.position, -Number(direction > 0)) + direction + length) % length;
    const { path, depth } = this.places()[this.position];
    let node = paths.root;
    for (let index = 0; index < depth; index++) {
      const label = paths.model.labelOf[paths.frameAt(path, index)];
      node = paths.children(node).find((child) => child.label === label) ?? node;
    }
    return node;
  }
}
