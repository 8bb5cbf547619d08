// The strip of activity over time, on which one drags to select a period.
import { freshContext } from './flame.js';

export class Strip {
  /** @type {?[number, number]} */
  period = null;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {import('./model.js').Model} model
   * @param {(period: ?[number, number]) => void} select
   */
  constructor(canvas, model, select) {
    this.canvas = canvas;
    this.model = model;
    this.heights = new Float64Array(model.facts.slices);
    /** @type {?number} */
    let anchor = null;
    /** @param {PointerEvent} event */
    const drag = ({ offsetX }) => {
      if (anchor === null) return;
      const last = this.heights.length - 1;
      const [from, to] = [Math.min(anchor, offsetX), Math.max(anchor, offsetX)].map((x) =>
        Math.max(0, Math.min(last, Math.floor((x / canvas.clientWidth) * this.heights.length))),
      );
      this.period = Math.abs(offsetX - anchor) < 3 ? null : [from, to + 1];
      this.draw();
    };
    canvas.addEventListener('pointerdown', (event) => {
      anchor = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener('pointermove', drag);
    canvas.addEventListener('pointerup', (event) => {
      drag(event);
      anchor = null;
      select(this.period);
    });
  }

  /** @param {(row: number) => boolean} wants */
  count(wants) {
    const { moments } = this.model;
    this.heights.fill(0);
    for (let at = 0; at < moments.length; at += 3) {
      if (wants(moments[at + 1])) this.heights[moments[at]] += moments[at + 2];
    }
  }

  draw() {
    const context = freshContext(this.canvas);
    const { clientWidth, clientHeight } = this.canvas;
    const [from, until] = this.period ?? [0, this.heights.length];
    const step = clientWidth / this.heights.length;
    const scale = (clientHeight - 4) / Math.max(1, ...this.heights);
    context.fillStyle = getComputedStyle(this.canvas).getPropertyValue('--accent');
    context.globalAlpha = this.period ? 0.14 : 0;
    context.fillRect(from * step, 0, (until - from) * step, clientHeight);
    this.heights.forEach((height, slice) => {
      const left = Math.round(slice * step);
      context.globalAlpha = slice >= from && slice < until ? 0.6 : 0.18;
      context.fillRect(left, clientHeight, Math.round((slice + 1) * step) - left, -height * scale);
    });
  }
}
