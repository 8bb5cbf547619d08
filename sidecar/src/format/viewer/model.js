// The profile, as the page carries it.
//
// Rows and spans are variable-length numbers in base64. A row is its metric, its owner, its weight, how many frames
// stand on the one that has its self weight, how many frames it shares with the row before, how many follow, and those.
// A span is the microseconds since the one before, its length, a row and a weight.

/**
 * @typedef {object} Pause
 * @property {number} from In seconds, as all times are.
 * @property {number} length
 * @property {number} pid
 * @property {string} kind
 * @property {string} culprit
 * @property {boolean} isStall
 * @property {boolean} isCollection
 */

/**
 * @typedef {object} Facts
 * @property {string} title
 * @property {?string} host
 * @property {?number} start Since 1970.
 * @property {string[]} summary
 * @property {[name: string, noun: string][]} metrics
 * @property {[process: string, pid: number, thread: string, tid: number, program: string][]} owners
 * @property {number} rowCount
 * @property {number} frameCount The frames of all rows together.
 * @property {number} seconds
 * @property {number} period Between the clock's samples, or 0.
 * @property {Pause[]} pauses
 * @property {?number} scale In a comparison, what multiplies the weights before.
 * @property {boolean} threads
 * @property {boolean} tiers
 * @property {boolean} reverse
 * @property {number} minWidth In percent.
 */

/** @typedef {{name: string, kind: number, library: string}} Label */

export const KIND = { native: 0, kernel: 1, java: 2, javascript: 3, jit: 4, marker: 5 };
export const TIERS = ['optimised', 'interpreted', 'baseline', 'inlined'];
export const INLINED = 3;

/** @param {string} id */
export function payload(id) {
  return document.getElementById(id)?.textContent ?? '';
}

export class NumberStream {
  /** @param {string} base64 */
  constructor(base64) {
    this.bytes = atob(base64);
    this.at = 0;
  }

  hasMore() {
    return this.at < this.bytes.length;
  }

  next() {
    for (let sum = 0, factor = 1; ; factor *= 128) {
      const byte = this.bytes.charCodeAt(this.at++);
      sum += (byte & 127) * factor;
      if (!(byte >= 128)) return sum;
    }
  }
}

export class Model {
  constructor() {
    /** @type {Facts} */
    this.facts = JSON.parse(payload('facts-data'));
    /** @type {Label[]} */
    this.labels = [];
    /** @type {Map<string, number>} */
    this.labelIds = new Map();
    /** @type {number[]} By frame. Frames that differ only in their tier or line share a label. */
    this.labelOf = [];
    /** @type {number[]} By frame. */
    this.tierOf = [];
    for (const [name, kind, tier, library] of JSON.parse(payload('frames-data'))) {
      this.addFrame(this.facts.tiers && tier > 0 ? `${name} (${TIERS[tier]})` : name, kind, tier, library);
    }
    /** The frames of each owner's process and thread, or -1. */
    this.roots = this.facts.owners.map(([process, , thread, tid]) => [
      process ? this.addFrame(process, KIND.marker, 0, '') : -1,
      thread || tid ? this.addFrame(tid ? `[${thread} tid=${tid}]` : `[${thread}]`, KIND.marker, 0, '') : -1,
    ]);
    /** Stands for a stack of which no frame is shown. */
    this.allHidden = this.addFrame('[only hidden frames]', KIND.marker, 0, '');

    const count = this.facts.rowCount;
    this.metric = new Uint8Array(count);
    this.owner = new Uint32Array(count);
    this.weight = new Float64Array(count);
    this.aboveSelf = new Uint32Array(count);
    /** Where each row's frames start, and the last one's end. */
    this.starts = new Uint32Array(count + 1);
    this.frames = new Int32Array(this.facts.frameCount);
    this.readRows(new NumberStream(payload('rows-data')));
  }

  /**
   * @param {string} name
   * @param {number} kind
   * @param {number} tier
   * @param {string} library
   */
  addFrame(name, kind, tier, library) {
    const key = Model.key(name, kind);
    const label = this.labelIds.get(key) ?? this.labels.push({ name, kind, library }) - 1;
    this.labelIds.set(key, label);
    this.tierOf.push(tier);
    return this.labelOf.push(label) - 1;
  }

  /**
   * A label as text, which stays the same in another recording.
   * @param {string} name
   * @param {number} kind
   */
  static key(name, kind) {
    return kind === KIND.kernel ? `${name}_[k]` : kind === KIND.native || kind === KIND.marker ? name : `${name}_[j]`;
  }

  /** @param {NumberStream} stream */
  readRows(stream) {
    const { starts, frames } = this;
    for (let row = 0, end = 0; row < this.weight.length; row++) {
      this.metric[row] = stream.next();
      this.owner[row] = stream.next();
      this.weight[row] = stream.next();
      this.aboveSelf[row] = stream.next();
      const shared = stream.next();
      if (shared > 0) frames.copyWithin(end, starts[row - 1], starts[row - 1] + shared);
      end += shared;
      for (let rest = stream.next(); rest > 0; rest--) frames[end++] = stream.next();
      starts[row + 1] = end;
    }
  }
}
