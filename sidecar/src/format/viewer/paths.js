// The stacks that are on show, and the tree over them. A node's children are found only when they are drawn.
import { KIND } from './model.js';

/** @typedef {import('./model.js').Model} Model */

/**
 * @typedef {object} Selection
 * @property {(row: number) => boolean} wants
 * @property {?[number, number]} period
 * @property {boolean} threads
 * @property {boolean} reverse
 * @property {boolean} hideNative
 * @property {boolean} hideKernel
 */

/** Weights of a function or a node. Outside a comparison, all is `after`. */
export class Weights {
  before = 0;
  after = 0;

  /** In a comparison it is the sum, so that what has vanished has a width too. */
  get both() {
    return this.before + this.after;
  }

  /**
   * @param {Paths} paths
   * @param {number} path
   */
  add(paths, path) {
    if (paths.isBefore[path]) this.before += paths.weights[path];
    else this.after += paths.weights[path];
  }
}

export class FrameNode extends Weights {
  /** @type {number[]} */
  members = [];
  /** @type {?FrameNode[]} */
  known = null;
  /** The weight to its left. */
  start = 0;
  /** By tier. */
  tiers = [0, 0, 0, 0];

  /**
   * @param {?FrameNode} parent
   * @param {number} label -1 for the root.
   */
  constructor(parent, label) {
    super();
    this.parent = parent;
    this.label = label;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
  }
}

export class Paths {
  /**
   * @param {Model} model
   * @param {Selection} selection
   */
  constructor(model, selection) {
    const weights = model.weightsIn(selection.period);
    const isHidden = Uint8Array.from(model.labelOf, (label) => {
      const { kind } = model.labels[label];
      return Number((kind === KIND.native && selection.hideNative) || (kind === KIND.kernel && selection.hideKernel));
    });
    this.model = model;
    this.isReversed = selection.reverse;
    this.frames = new Int32Array(model.frames.length + 2 * weights.length);
    this.starts = [0];
    /** @type {number[]} */
    this.weights = [];
    /** @type {boolean[]} */
    this.isBefore = [];
    this.root = new FrameNode(null, -1);
    for (let row = 0, end = 0; row < weights.length; row++) {
      if (weights[row] === 0 || !selection.wants(row)) continue;
      const [process, thread] = model.roots[model.owner[row]];
      if (process >= 0) this.frames[end++] = process;
      if (thread >= 0 && selection.threads) this.frames[end++] = thread;
      for (let at = model.starts[row]; at < model.starts[row + 1]; at++) {
        if (!isHidden[model.frames[at]]) this.frames[end++] = model.frames[at];
      }
      const isBefore = model.facts.scale !== null && model.metric[row] === 0;
      this.starts.push(end);
      this.isBefore.push(isBefore);
      const path = this.weights.push(weights[row] * (isBefore ? (model.facts.scale ?? 1) : 1)) - 1;
      this.root.members.push(path);
      this.root.add(this, path);
    }
  }

  /**
   * In the order of their names.
   * @param {FrameNode} node
   */
  children(node) {
    if (node.known) return node.known;
    const { labelOf, tierOf, labels } = this.model;
    /** @type {Map<number, FrameNode>} */
    const byLabel = new Map();
    for (const path of node.members) {
      const start = this.starts[path];
      const end = this.starts[path + 1];
      if (node.depth >= end - start) continue;
      const frame = this.frames[this.isReversed ? end - 1 - node.depth : start + node.depth];
      let child = byLabel.get(labelOf[frame]);
      if (!child) byLabel.set(labelOf[frame], (child = new FrameNode(node, labelOf[frame])));
      child.members.push(path);
      child.add(this, path);
      child.tiers[tierOf[frame]] += this.weights[path];
    }
    node.known = [...byLabel.values()].sort((a, b) => (labels[a.label].name < labels[b.label].name ? -1 : 1));
    node.known.reduce((start, child) => (child.start = start) + child.both, node.start);
    return node.known;
  }

  /**
   * The weight of a node's stacks that have a matching frame. None counts twice.
   * @param {FrameNode} node
   * @param {Uint8Array} matches By label.
   */
  matched(node, matches) {
    const { labelOf } = this.model;
    const sum = new Weights();
    for (const path of node.members) {
      let at = this.starts[path];
      while (at < this.starts[path + 1] && !matches[labelOf[this.frames[at]]]) at++;
      if (at < this.starts[path + 1]) sum.add(this, path);
    }
    return sum;
  }

  /**
   * Self and total by label. A recursive function counts once in a stack.
   * @param {FrameNode} node
   */
  tally(node) {
    const { labelOf, labels } = this.model;
    const rows = labels.map((_, label) => ({ label, own: new Weights(), total: new Weights() }));
    const seenIn = new Int32Array(labels.length).fill(-1);
    for (const path of node.members) {
      for (let at = this.starts[path], end = this.starts[path + 1]; at < end; at++) {
        const label = labelOf[this.frames[at]];
        if (seenIn[label] !== path) rows[label].total.add(this, path);
        if (at === end - 1) rows[label].own.add(this, path);
        seenIn[label] = path;
      }
    }
    return rows.filter((row) => row.total.both > 0);
  }

  /**
   * The callers (-1) or the callees (1) of a function, wherever it is. Greatest first.
   * @param {number} label
   * @param {-1 | 1} step
   */
  neighbours(label, step) {
    const { labelOf } = this.model;
    /** @type {Map<number, {weights: Weights, seenIn: number}>} */
    const found = new Map();
    for (const path of this.root.members) {
      for (let at = this.starts[path] + Number(step < 0), end = this.starts[path + 1] - Number(step > 0); at < end; at++) {
        if (labelOf[this.frames[at]] !== label) continue;
        const other = labelOf[this.frames[at + step]];
        const entry = found.get(other) ?? { weights: new Weights(), seenIn: -1 };
        if (entry.seenIn !== path) entry.weights.add(this, path);
        entry.seenIn = path;
        found.set(other, entry);
      }
    }
    return [...found].map(([other, { weights }]) => ({ label: other, weights })).sort((a, b) => b.weights.both - a.weights.both);
  }
}
