// The stacks that are on show, and the tree over them. A node's children are found only when they are drawn.
import { KIND } from './model.js';

/** @typedef {import('./model.js').Model} Model */

/**
 * @typedef {object} Selection
 * @property {(row: number) => boolean} wants
 * @property {Float64Array} weights By row.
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
    const { weights } = selection;
    const isHidden = Uint8Array.from(model.labelOf, (label) => {
      const { kind } = model.labels[label];
      return Number((kind === KIND.native && selection.hideNative) || (kind === KIND.kernel && selection.hideKernel));
    });
    this.model = model;
    this.isReversed = selection.reverse;
    this.frames = new Int32Array(model.frames.length + 3 * weights.length);
    this.starts = [0];
    /** @type {number[]} */
    this.weights = [];
    /** @type {boolean[]} */
    this.isBefore = [];
    /** @type {number[]} By path, where in `frames` the one is that has its self weight. */
    this.selves = [];
    this.root = new FrameNode(null, -1);
    for (let row = 0, end = 0; row < weights.length; row++) {
      if (weights[row] === 0 || !selection.wants(row)) continue;
      const [process, thread] = model.roots[model.owner[row]];
      if (process >= 0) this.frames[end++] = process;
      if (thread >= 0 && selection.threads) this.frames[end++] = thread;
      const [first, ownFrame] = [end, model.starts[row + 1] - 1 - model.aboveSelf[row]];
      let own = first;
      for (let at = model.starts[row]; at < model.starts[row + 1]; at++) {
        if (isHidden[model.frames[at]]) continue;
        if (at <= ownFrame) own = end;
        this.frames[end++] = model.frames[at];
      }
      if (end === first && model.starts[row + 1] > model.starts[row]) this.frames[end++] = model.allHidden;
      this.selves.push(Math.min(own, end - 1));
      const isBefore = model.facts.scale !== null && model.metric[row] === 0;
      this.starts.push(end);
      this.isBefore.push(isBefore);
      const path = this.weights.push(weights[row] * (isBefore ? (model.facts.scale ?? 1) : 1)) - 1;
      this.root.members.push(path);
      this.root.add(this, path);
    }
    /** What shares are of. */
    this.whole = Math.max(this.root.before, this.root.after);
  }

  /** @param {number} path */
  depth(path) {
    return this.starts[path + 1] - this.starts[path];
  }

  /**
   * @param {number} path
   * @param {number} index In the direction of the graph.
   */
  frameAt(path, index) {
    return this.frames[this.isReversed ? this.starts[path + 1] - 1 - index : this.starts[path] + index];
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
      if (node.depth >= this.depth(path)) continue;
      const frame = this.frameAt(path, node.depth);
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
        if (at === this.selves[path]) rows[label].own.add(this, path);
        seenIn[label] = path;
      }
    }
    return rows.filter((row) => row.total.both > 0);
  }

  /**
   * The callers (-1) or the callees (1) of a function, in the stacks of a node. Greatest first.
   * @param {FrameNode} node
   * @param {number} label
   * @param {-1 | 1} step
   */
  neighbours(node, label, step) {
    const { labelOf } = this.model;
    /** @type {Map<number, {weights: Weights, seenIn: number}>} */
    const found = new Map();
    for (const path of node.members) {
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
