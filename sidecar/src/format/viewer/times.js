// When each row's weight arose. A span's weight is spread evenly over its length.
import { NumberStream, payload } from './model.js';

/** @typedef {[from: number, until: number]} Period In seconds. */

export class Times {
  /** @type {number[]} */
  starts = [];
  /** @type {number[]} */
  lengths = [];
  /** @type {number[]} */
  rows = [];
  /** @type {number[]} */
  weights = [];

  /** @param {import('./model.js').Model} model */
  constructor(model) {
    this.model = model;
    const stream = new NumberStream(payload('spans-data'));
    for (let micros = 0; stream.hasMore(); ) {
      micros += stream.next();
      this.starts.push(micros / 1e6);
      this.lengths.push(stream.next() / 1e6);
      this.rows.push(stream.next());
      this.weights.push(stream.next());
    }
    this.seconds = Math.max(model.facts.seconds, 0.001);
    this.areKnown = this.rows.length > 0;
  }

  /**
   * By row. What comes at the very end belongs to a period that reaches there.
   * @param {?Period} period
   */
  weightsIn(period) {
    if (!period) return this.model.weight;
    const [from, until] = [period[0], period[1] < this.seconds ? period[1] : Infinity];
    const sums = new Float64Array(this.model.weight.length);
    for (let at = 0; at < this.rows.length && this.starts[at] < until; at++) {
      const [start, length] = [this.starts[at], this.lengths[at]];
      const part = length > 0 ? (Math.min(until, start + length) - Math.max(from, start)) / length : Number(start >= from);
      if (part > 0) sums[this.rows[at]] += part * this.weights[at];
    }
    return sums;
  }

  /**
   * For each of some groups of rows, the weight in each step of time.
   * @param {number} step
   * @param {number} groups
   * @param {(row: number) => number} groupOf -1 for a row that is in none.
   */
  bins(step, groups, groupOf) {
    const count = Math.max(1, Math.ceil(this.seconds / step - 1e-6));
    const all = Array.from({ length: groups }, () => new Float64Array(count));
    // Where the weight of a whole step changes, so that a long span costs no more than a short one.
    const changes = Array.from({ length: groups }, () => new Float64Array(count + 1));
    const groupOfRow = Int32Array.from(this.model.weight, (_, row) => groupOf(row));
    for (let at = 0; at < this.rows.length; at++) {
      const group = groupOfRow[this.rows[at]];
      if (group < 0) continue;
      const [start, end] = [this.starts[at] / step, (this.starts[at] + this.lengths[at]) / step];
      const [first, last] = [Math.min(count - 1, Math.floor(start)), Math.min(count - 1, Math.floor(end))];
      if (first === last) {
        all[group][first] += this.weights[at];
        continue;
      }
      const inAStep = this.weights[at] / (end - start);
      all[group][first] += inAStep * (first + 1 - start);
      all[group][last] += inAStep * (end - last);
      changes[group][first + 1] += inAStep;
      changes[group][last] -= inAStep;
    }
    for (const [group, bins] of all.entries()) {
      for (let bin = 0, level = 0; bin < count; bin++) {
        level += changes[group][bin];
        if (level > 1e-6) bins[bin] += level;
      }
    }
    return all;
  }
}
