// The flame graph. Its canvas has the size of the window, however deep the stacks are.
import { INLINED, KIND } from './model.js';

/** @typedef {import('./paths.js').Paths} Paths */
/** @typedef {import('./paths.js').FrameNode} FrameNode */
/** @typedef {{node: FrameNode, x: number, width: number}} Box */

const ROW = 18;
const NARROWEST = 0.5;
const MATCH = 'hsl(312 88% 68%)';
const LEADS_TO_MATCH = 'hsl(312 90% 42%)';

/** @type {[name: string, hue: number, saturation: number][]} By kind, and then for inlined frames. */
export const PALETTE = [
  ['Native', 6, 72],
  ['Kernel', 31, 92],
  ['Java', 128, 46],
  ['JavaScript', 51, 84],
  ['Other JIT', 266, 60],
  ['Process, thread or note', 216, 12],
  ['Inlined', 182, 48],
];

/**
 * Each is light enough for dark names. So a frame is dimmed by taking its colour away, and not its light.
 * @param {number} index Into the palette.
 * @param {number} shade From 0 to 1.
 */
export function paint(index, shade = 0.5, isDimmed = false) {
  const [, hue, saturation] = PALETTE[index];
  const isDark = document.documentElement.classList.contains('dark');
  const lightness = (isDark ? 62 : 67) + 9 * shade + (isDimmed && !isDark ? 9 : 0);
  return `hsl(${hue + 8 * shade - 4} ${saturation * (isDark ? 0.8 : 1) * (isDimmed ? 0.4 : 1)}% ${lightness}%)`;
}

/** @param {{before: number, after: number}} weights */
export function paintChange({ before, after }, isDimmed = false) {
  const strength = Math.sqrt(Math.abs(after - before) / Math.max(after, before, 1e-9)) * (isDimmed ? 0.5 : 1);
  return `hsl(${after > before ? 4 : 216} ${88 * strength}% ${86 - 22 * strength}%)`;
}

/**
 * Gives a canvas as many pixels as it takes on the screen.
 * @param {HTMLCanvasElement} canvas
 */
export function freshContext(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

export class Flame {
  /** @type {Box[][]} By depth, from left to right. */
  levels = [];
  /** @type {?import('./search.js').Search} */
  search = null;
  /** @type {?FrameNode} */
  current = null;
  zoomDepth = 0;

  /**
   * @param {HTMLElement} scroller
   * @param {HTMLCanvasElement} canvas
   * @param {HTMLElement} extent Gives the scroller its height.
   * @param {Paths} paths
   */
  constructor(scroller, canvas, extent, paths) {
    this.scroller = scroller;
    this.canvas = canvas;
    this.extent = extent;
    this.paths = paths;
    scroller.addEventListener('scroll', () => this.draw());
  }

  /** @param {FrameNode} zoom */
  layOut(zoom) {
    const { clientWidth } = this.canvas;
    const scale = clientWidth / (zoom.both || 1);
    const least = Math.max(NARROWEST / scale, (this.paths.root.both * this.paths.model.facts.minWidth) / 100);
    this.levels = [];
    this.zoomDepth = zoom.depth;
    for (let node = /** @type {?FrameNode} */ (zoom); node; node = node.parent) this.levels[node.depth] = [{ node, x: 0, width: clientWidth }];
    for (let level = this.levels[zoom.depth]; ; this.levels.push(level)) {
      const children = level.flatMap((box) => this.paths.children(box.node).filter((child) => child.both >= least));
      level = children.map((node) => ({ node, x: (node.start - zoom.start) * scale, width: node.both * scale }));
      if (level.length === 0) break;
    }
    this.extent.style.height = `${Math.max(0, this.levels.length * ROW - this.scroller.clientHeight)}px`;
  }

  /** @param {FrameNode} node */
  reveal(node) {
    const { scrollTop, clientHeight } = this.scroller;
    this.scroller.scrollTop = Math.min(node.depth * ROW, Math.max(scrollTop, (node.depth + 1) * ROW - clientHeight));
  }

  /**
   * Scrolls so that a node is near the top, if much of what it calls would be out of sight.
   * @param {FrameNode} node
   */
  bringUp(node) {
    const { scrollTop, clientHeight } = this.scroller;
    const y = node.depth * ROW - scrollTop;
    if (y < 0 || y > clientHeight / 2) this.scroller.scrollTop = node.depth * ROW - Math.min(4 * ROW, clientHeight / 3);
  }

  /** @param {FrameNode} node */
  colour(node) {
    const { labels, facts } = this.paths.model;
    if (this.search?.matches[node.label]) return MATCH;
    const isDimmed = node.depth < this.zoomDepth || this.search !== null;
    if (facts.scale !== null) return paintChange(node, isDimmed);
    const { name, kind } = labels[node.label] ?? { name: '', kind: KIND.marker };
    let hash = 0;
    for (let at = Math.max(0, name.length - 16); at < name.length; at++) hash = (hash * 31 + name.charCodeAt(at)) % 101;
    return paint(kind !== KIND.native && node.tiers[INLINED] * 2 > node.both ? PALETTE.length - 1 : kind, hash / 100, isDimmed);
  }

  /**
   * The part of a name that tells most: a Java name loses its package first, and a script its directories.
   * @param {CanvasRenderingContext2D} context
   * @param {FrameNode} node
   * @param {number} room
   */
  caption(context, node, room) {
    const { name, kind } = this.paths.model.labels[node.label] ?? { name: 'all', kind: KIND.marker };
    let text = name.slice(0, 400);
    if (context.measureText(text).width <= room) return text;
    if (kind === KIND.java) text = text.replace(/^(?:[a-z]\w*[./])+(?=.*\.)/, '');
    if (kind === KIND.javascript) text = text.replace(/ \S*\//, ' ');
    const { width } = context.measureText(text);
    return width <= room ? text : `${text.slice(0, Math.max(1, Math.floor((text.length * (room - 12)) / width)))}…`;
  }

  draw() {
    const context = freshContext(this.canvas);
    const { scrollTop, clientHeight } = this.scroller;
    context.font = '12px system-ui, sans-serif';
    context.textBaseline = 'middle';
    context.strokeStyle = getComputedStyle(this.canvas).color;
    context.lineWidth = 2;
    for (const level of this.levels.slice(Math.floor(scrollTop / ROW), Math.ceil((scrollTop + clientHeight) / ROW))) {
      for (const { node, x, width } of level) {
        const y = node.depth * ROW - scrollTop;
        context.fillStyle = this.colour(node);
        context.fillRect(x, y, width > 2 ? width - 0.7 : width, ROW - 1);
        const leading = this.search && node.depth >= this.zoomDepth ? this.search.partBelow(node) : 0;
        context.fillStyle = LEADS_TO_MATCH;
        if (leading > 0) context.fillRect(x, y + ROW - 4, Math.max(Math.min(width, 3), leading * width), 3);
        context.fillStyle = '#111418';
        if (width > 30) context.fillText(this.caption(context, node, width - 8), x + 4, y + ROW / 2, width - 6);
        if (node === this.current) context.strokeRect(x + 1, y + 1, Math.max(1, width - 3), ROW - 3);
      }
    }
  }

  /** @param {MouseEvent} event */
  nodeAt({ offsetX, offsetY }) {
    const level = this.levels[Math.floor((offsetY + this.scroller.scrollTop) / ROW)];
    return level?.find((box) => box.x <= offsetX && offsetX < box.x + box.width)?.node ?? null;
  }

  /**
   * @param {FrameNode} node
   * @param {string} key
   */
  neighbour(node, key) {
    if (key === 'ArrowUp') return node.parent;
    const level = this.levels[node.depth + Number(key === 'ArrowDown')] ?? [];
    if (key === 'ArrowDown') return level.filter((box) => box.node.parent === node).sort((a, b) => b.width - a.width)[0]?.node;
    return level[level.findIndex((box) => box.node === node) + (key === 'ArrowLeft' ? -1 : 1)]?.node;
  }
}
