// Numbers as people read them, and elements. Names only ever become text nodes.

/** @type {Record<string, number>} */
const SECONDS_IN = { nanoseconds: 1e-9, microseconds: 1e-6, milliseconds: 1e-3, seconds: 1 };

/** @param {string} id */
export const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(string | Node)} content
 */
export function element(tag, className, ...content) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...content);
  return made;
}

/** @param {string} colour */
export function swatch(colour) {
  const made = element('i', 'swatch');
  made.style.background = colour;
  return made;
}

/**
 * @param {number} portion
 * @param {number} whole
 */
export function share(portion, whole) {
  return `${((100 * portion) / (whole || 1)).toFixed(2)}%`;
}

/**
 * With one decimal, in the last of the units of which it is at least one.
 * @param {number} number
 * @param {[unit: string, size: number][]} units
 */
function scaled(number, units) {
  const index = Math.max(0, units.findLastIndex(([, size]) => Math.abs(number) >= size));
  return `${(number / units[index][1]).toFixed(Math.min(index, 1))} ${units[index][0]}`;
}

/** @param {number} seconds */
export const duration = (seconds) => scaled(seconds, [['µs', 1e-6], ['ms', 1e-3], ['s', 1]]);

/**
 * For a table.
 * @param {number} weight
 * @param {string} noun
 */
export function amount(weight, noun) {
  if (noun === 'bytes') return scaled(weight, [['B', 1], ['KB', 2 ** 10], ['MB', 2 ** 20], ['GB', 2 ** 30]]);
  return Object.hasOwn(SECONDS_IN, noun) ? duration(weight * SECONDS_IN[noun]) : Math.round(weight).toLocaleString('en');
}

/**
 * For a sentence.
 * @param {number} weight
 * @param {string} noun
 */
export function amountWithNoun(weight, noun) {
  const text = amount(weight, noun);
  return text.includes(' ') ? text : `${text} ${text === '1' ? noun.replace(/s$/, '') : noun}`;
}

/**
 * Beside the pointer. With no heading it is hidden.
 * @param {MouseEvent} event
 * @param {string} heading
 * @param {string[]} lines
 */
export function showTooltip({ clientX, clientY }, heading = '', lines = []) {
  const tooltip = part('tooltip');
  tooltip.hidden = !heading;
  tooltip.replaceChildren(element('b', '', heading), lines.filter(Boolean).join('\n'));
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 8))}px`;
  tooltip.style.top = `${clientY + (clientY + tooltip.offsetHeight + 24 > innerHeight ? -tooltip.offsetHeight - 8 : 18)}px`;
}
