// The part of the page that shows time, and in which a period is chosen.
import { LANE, drawAxis, drawBars, drawHeat, drawMarks, gridFor } from './charts.js';
import { fillStalls } from './tables.js';
import { amountWithNoun, duration, element, part, showTooltip } from './text.js';

/** @typedef {import('./times.js').Period} Period */
/** @typedef {import('./model.js').Pause} Pause */

/**
 * @typedef {object} Shown
 * @property {string} key It changes when any but the period does.
 * @property {string} panel
 * @property {string} noun
 * @property {(row: number) => boolean} wants
 * @property {string[]} lanes The threads' keys.
 * @property {(row: number) => number} laneOf
 * @property {Pause[]} pauses
 */

const MAX_BARS = 400;
/** A key moves the period by this part of the whole. */
const KEY_STEP = 1 / 50;

/** @param {string} id */
const canvasOf = (id) => /** @type {HTMLCanvasElement} */ (part(id));

export class Timeline {
  /** @type {?Period} */
  period = null;
  /** @type {?Shown} */
  shown = null;
  /** @type {Float64Array[]} */
  bars = [];
  /** @type {Float64Array[]} Those of the heat map, or of the lanes. */
  panelBins = [];
  grid = { column: 1, cells: 1 };

  /**
   * @param {import('./times.js').Times} times
   * @param {{period: (period: ?Period, isStep?: boolean) => void, pause: (period: Period, isStall: boolean) => void, thread: (key: string) => void}} choose
   */
  constructor(times, choose) {
    this.times = times;
    this.choose = choose;
    /** @param {MouseEvent} event */
    const instant = (event) => /** @type {Period} */ ([this.timeAt(event), this.timeAt(event)]);
    this.dragOn(part('strip'), instant, () => null);
    this.dragOn(part('lanes'), instant, () => null);
    this.dragOn(part('heat'), (event) => this.cellAt(event).period, (event) => this.cellAt(event).period);
    part('strip').addEventListener('keydown', (event) => this.onKey(event));
    part('marks').addEventListener('click', (event) => this.choosePause(this.pauseAt(event)));
    part('marks').addEventListener('mousemove', (event) => {
      const pause = this.pauseAt(event);
      showTooltip(event, pause?.kind, pause && [`${duration(pause.length)} from ${pause.from.toFixed(3)} s`, pause.culprit]);
    });
    part('heat').addEventListener('mousemove', (event) => {
      const { bin, period } = this.cellAt(event);
      showTooltip(event, Timeline.describe(period), [amountWithNoun(this.panelBins[0][bin] ?? 0, this.shown?.noun ?? '')]);
    });
    for (const id of ['marks', 'heat']) part(id).addEventListener('mouseleave', showTooltip);
  }

  /** @param {Period} period */
  static describe(period) {
    return `${period.map((time) => time.toFixed(3)).join(' – ')} s`;
  }

  /** @param {MouseEvent} event */
  timeAt({ clientX }) {
    const { left, width } = part('strip').getBoundingClientRect();
    return Math.max(0, Math.min(1, (clientX - left) / width)) * this.times.seconds;
  }

  /** @param {MouseEvent} event */
  cellAt(event) {
    const [{ column, cells }, { bottom, height }] = [this.grid, part('heat').getBoundingClientRect()];
    const cell = Math.max(0, Math.min(cells - 1, Math.floor(((bottom - event.clientY) / height) * cells)));
    const bin = Math.min(this.panelBins[0].length - 1, Math.floor(this.timeAt(event) / column) * cells + cell);
    return { bin, period: /** @type {Period} */ ([bin, bin + 1].map((edge) => (edge * column) / cells)) };
  }

  /**
   * The longest of those within a few pixels.
   * @param {MouseEvent} event
   */
  pauseAt(event) {
    const [time, slack] = [this.timeAt(event), (4 * this.times.seconds) / part('strip').clientWidth];
    const near = (this.shown?.pauses ?? []).filter(({ from, length }) => from - slack <= time && time <= from + length + slack);
    return near.sort((a, b) => b.length - a.length).at(0);
  }

  /** @param {Pause | undefined} pause */
  choosePause(pause) {
    if (pause) this.choose.pause([Math.max(0, pause.from), pause.from + pause.length], pause.isStall);
  }

  /**
   * @param {HTMLElement} canvas
   * @param {(event: MouseEvent) => Period} periodAt
   * @param {(event: MouseEvent) => ?Period} ofClick
   */
  dragOn(canvas, periodAt, ofClick) {
    /** @type {?{x: number, y: number, period: Period}} */
    let anchor = null;
    /** @param {PointerEvent} event */
    const follow = (event) => {
      if (!anchor) return;
      const edges = [...anchor.period, ...periodAt(event)];
      const isClick = Math.hypot(event.clientX - anchor.x, event.clientY - anchor.y) < 3;
      this.period = isClick ? ofClick(event) : [Math.min(...edges), Math.max(...edges)];
      this.draw();
    };
    canvas.addEventListener('pointerdown', (event) => {
      anchor = { x: event.clientX, y: event.clientY, period: periodAt(event) };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener('pointermove', follow);
    canvas.addEventListener('pointerup', (event) => {
      follow(event);
      anchor = null;
      this.choose.period(this.period);
    });
  }

  /**
   * The arrows move the period, and with Shift its end.
   * @param {KeyboardEvent} event
   */
  onKey(event) {
    const { seconds } = this.times;
    const step = seconds * KEY_STEP;
    const move = { ArrowLeft: -step, ArrowRight: step, Home: -seconds, End: seconds }[event.key];
    if (move === undefined) return;
    event.preventDefault();
    if (!this.period) return this.choose.period([0, 5 * step]);
    const [from, until] = this.period;
    const shift = Math.max(-from, Math.min(seconds - until, move));
    const resized = Math.min(seconds, Math.max(from + step / 5, until + move));
    return this.choose.period(event.shiftKey ? [from, resized] : [from + shift, until + shift], true);
  }

  /** @param {Shown} shown */
  count({ panel, wants, lanes, laneOf, pauses }) {
    const { times } = this;
    const { period } = times.model.facts;
    /** @param {number} row */
    const asOne = (row) => (wants(row) ? 0 : -1);
    // A bar with one sample or none would be all noise.
    const step = times.seconds / Math.max(10, Math.min(MAX_BARS, Math.floor(times.seconds / (4 * period))));
    this.bars = times.bins(step, 1, asOne);
    if (panel === 'heat') {
      this.grid = gridFor(times.seconds, part('heat').clientWidth, period);
      this.panelBins = times.bins(this.grid.column / this.grid.cells, 1, asOne);
      part('heat-scale').replaceChildren(...[duration(this.grid.column), '0'].map((text) => element('span', '', text)));
    } else if (panel === 'lanes') {
      this.panelBins = times.bins(step, lanes.length, laneOf);
      part('lanes').style.height = `${lanes.length * LANE}px`;
      part('lane-names').replaceChildren(...lanes.map((key) => this.laneName(key)));
    } else if (panel === 'stalls') {
      fillStalls(part('stalls'), pauses.filter(({ isStall }) => isStall), (stall) => this.choosePause(stall));
    }
  }

  /** @param {string} key */
  laneName(key) {
    const name = element('div', '', key);
    name.title = key;
    name.addEventListener('click', () => this.choose.thread(key));
    return name;
  }

  /**
   * @param {Shown} shown
   * @param {?Period} period
   */
  show(shown, period) {
    for (const panel of ['heat', 'lanes', 'stalls']) {
      part(`${panel}-panel`).hidden = shown.panel !== panel;
      part(`${panel}-tab`).ariaPressed = String(shown.panel === panel);
    }
    if (shown.key !== this.shown?.key) this.count(shown);
    this.shown = shown;
    this.period = period;
    this.draw();
  }

  draw() {
    const axis = { seconds: this.times.seconds, period: this.period };
    const text = Timeline.describe(this.period ?? [0, axis.seconds]);
    part('period').textContent = text;
    part('strip').ariaValueText = text;
    drawAxis(canvasOf('axis'), axis);
    drawMarks(canvasOf('marks'), axis, this.shown?.pauses ?? []);
    drawBars(canvasOf('strip'), axis, this.bars);
    if (this.shown?.panel === 'heat') drawHeat(canvasOf('heat'), axis, this.grid, this.panelBins[0]);
    if (this.shown?.panel === 'lanes') drawBars(canvasOf('lanes'), axis, this.panelBins);
  }
}
