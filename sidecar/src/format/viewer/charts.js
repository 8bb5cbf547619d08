// Draws weight over time. All these canvases have one width, and so share one axis.
import { freshContext } from './flame.js';

/** @typedef {import('./times.js').Period} Period */
/** @typedef {import('./model.js').Pause} Pause */
/** @typedef {{seconds: number, period: ?Period}} Axis The whole length, and what is chosen of it. */
/** @typedef {{column: number, cells: number}} Grid The seconds of a heat map's column, and its cells. */

export const LANE = 16;
export const STALL_COLOUR = 'hsl(350 80% 52%)';
export const COLLECTION_COLOUR = 'hsl(38 92% 48%)';
const OTHER_PAUSE_COLOUR = 'hsl(216 12% 58%)';

/**
 * The least of 1, 2 and 5 times a power of ten that is no less.
 * @param {number} least
 */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

/** @param {HTMLElement} canvas */
const accent = (canvas) => getComputedStyle(canvas).getPropertyValue('--accent');

/** @param {ArrayLike<number>[]} series */
function peak(series) {
  return series.reduce((most, bins) => Array.from(bins).reduce((a, b) => Math.max(a, b), most), 1e-9);
}

/**
 * Fades what is not chosen.
 * @param {CanvasRenderingContext2D} context
 * @param {Axis} axis
 */
function veil(context, { seconds, period }) {
  if (!period) return;
  const { clientWidth, clientHeight } = context.canvas;
  const [left, right] = period.map((time) => (time / seconds) * clientWidth);
  context.globalAlpha = 0.65;
  context.fillStyle = getComputedStyle(context.canvas).getPropertyValue('--page');
  context.fillRect(0, 0, left, clientHeight);
  context.fillRect(right, 0, clientWidth, clientHeight);
  context.globalAlpha = 1;
  context.strokeStyle = accent(context.canvas);
  context.strokeRect(left, -1, right - left, clientHeight + 2);
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Axis} axis
 */
export function drawAxis(canvas, { seconds }) {
  const context = freshContext(canvas);
  const step = roundStep((seconds * 70) / Math.max(70, canvas.clientWidth));
  context.font = '11px system-ui, sans-serif';
  context.fillStyle = getComputedStyle(canvas).color;
  for (let tick = 0; tick * step < seconds; tick++) {
    const x = Math.round(((tick * step) / seconds) * canvas.clientWidth);
    context.fillRect(x, 3, 1, canvas.clientHeight);
    const label = `${Number((tick * step).toPrecision(6))} s`;
    if (x + 4 + context.measureText(label).width <= canvas.clientWidth) context.fillText(label, x + 4, 11);
  }
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Axis} axis
 * @param {Pause[]} pauses
 */
export function drawMarks(canvas, axis, pauses) {
  const context = freshContext(canvas);
  const [scale, height] = [canvas.clientWidth / axis.seconds, canvas.clientHeight];
  for (const { from, length, isStall, isCollection } of pauses.toSorted((a, b) => Number(a.isStall) - Number(b.isStall))) {
    const [x, width] = [from * scale, Math.max(isStall ? 3 : 1, length * scale)];
    context.fillStyle = isStall ? STALL_COLOUR : OTHER_PAUSE_COLOUR;
    context.fillRect(x, isStall ? 0 : height / 2, width, height);
    context.fillStyle = COLLECTION_COLOUR;
    if (isCollection) context.fillRect(x, height / 2, width, height);
  }
  veil(context, axis);
}

/**
 * Each series gets an equal part of the height.
 * @param {HTMLCanvasElement} canvas
 * @param {Axis} axis
 * @param {Float64Array[]} series
 */
export function drawBars(canvas, axis, series) {
  const context = freshContext(canvas);
  const height = canvas.clientHeight / series.length;
  const scale = (height - 2) / peak(series);
  context.fillStyle = accent(canvas);
  context.globalAlpha = 0.7;
  for (const [lane, bins] of series.entries()) {
    const step = canvas.clientWidth / bins.length;
    for (const [bin, weight] of bins.entries()) {
      const left = Math.round(bin * step);
      if (weight > 0) context.fillRect(left, (lane + 1) * height, Math.round((bin + 1) * step) - left, -Math.max(1, weight * scale));
    }
  }
  veil(context, axis);
}

/**
 * A column is a second where that fits, and a cell can hold a few samples of a thread.
 * @param {number} seconds
 * @param {number} width
 * @param {number} period Between samples.
 * @returns {Grid}
 */
export function gridFor(seconds, width, period) {
  const column = roundStep(Math.max(Math.min(1, seconds / 20), (seconds * 4) / Math.max(4, width)));
  return { column, cells: [50, 25, 20, 10, 5].find((cells) => column / cells >= 1.9 * period) ?? 2 };
}

/**
 * Time runs up each column, and then on to the next.
 * @param {HTMLCanvasElement} canvas
 * @param {Axis} axis
 * @param {Grid} grid
 * @param {Float64Array} bins
 */
export function drawHeat(canvas, { seconds, period }, { column, cells }, bins) {
  const context = freshContext(canvas);
  const [width, height, most] = [(canvas.clientWidth * column) / seconds, canvas.clientHeight / cells, peak([bins])];
  for (const [bin, weight] of bins.entries()) {
    const [x, y, middle] = [Math.floor(bin / cells), cells - 1 - (bin % cells), ((bin + 0.5) * column) / cells];
    const isChosen = period !== null && middle >= period[0] && middle < period[1];
    const [left, top] = [Math.round(x * width), Math.round(y * height)];
    context.fillStyle = isChosen ? accent(canvas) : 'hsl(14 88% 50%)';
    context.globalAlpha = (weight > 0 || isChosen ? 0.1 : 0) + (0.9 * weight) / most;
    context.fillRect(left, top, Math.round((x + 1) * width) - left - Number(width > 6), Math.round((y + 1) * height) - top);
  }
}
