// What a user does with the pages that the test `the_page_works_in_chromium_and_in_firefox` writes.
'use strict';
const assert = require('assert/strict');

const EVIL = '</script><img src=x onerror=alert(1)>';
const ROW = 18;

function helpersFor(page) {
  const text = (id) => page.evaluate((own) => document.getElementById(own).textContent, id);
  return {
    page,
    text,
    open: async (name) => {
      await page.goto('about:blank');
      await page.goto(`file://${process.cwd()}/${name}`);
    },
    press: async (...keys) => {
      for (const key of keys) await page.keyboard.press(key);
    },
    // Of an element, by parts of its size.
    point: async (selector, across, down) => {
      const { x, y, width, height } = await page.evaluate((own) => document.querySelector(own).getBoundingClientRect().toJSON(), selector);
      return [x + across * width, y + (down < 1 ? down * height : down)];
    },
    click: (selector) => page.evaluate((own) => document.querySelector(own).click(), selector),
    all: (selector) => page.evaluate((own) => [...document.querySelectorAll(own)].map((found) => found.textContent), selector),
    focused: () => page.evaluate(() => document.activeElement.id || `${document.activeElement.closest('[id]').id}: ${document.activeElement.textContent}`),
    state: async () => Object.fromEntries(new URLSearchParams(await page.evaluate(() => location.hash.slice(1)))),
    back: () => page.evaluate(() => new Promise((resolve) => {
      addEventListener('popstate', () => resolve(), { once: true });
      history.back();
    })),
    pixel: (x, y) => page.evaluate((at) => [...document.getElementById('flame').getContext('2d').getImageData(...at, 1, 1).data], [x, y]),
    matched: async () => Number(/\(([\d.]+)%/.exec(await text('matched'))[1]),
  };
}

const depth = (level) => (level + 0.5) * ROW;

async function graph({ page, text, open, press, point, click, all, focused, state }) {
  await open('plain.html');
  assert.equal(await text('title'), EVIL);
  await page.mouse.move(...(await point('#flame', 0.05, depth(2))));
  assert.ok((await text('tooltip')).startsWith(`${EVIL}10 samples`));
  await page.mouse.click(...(await point('#flame', 0.85, depth(2))));
  assert.equal(await text('status'), 'beta: 30 samples (30.00%)');
  await page.reload();
  assert.equal(await text('status'), 'beta: 30 samples (30.00%)');
  await press('Escape');
  await page.fill('#search', 'l[e]af|alpha');
  assert.equal(await text('matched'), 'Matched 90 samples (90.00%)');
  await page.fill('#search', 'vfs');
  await click('#hide-kernel');
  assert.equal(await text('matched'), 'Matched 0 samples (0.00%)');
  await press('Escape');
  assert.deepEqual([await text('matched'), await page.inputValue('#search'), (await state()).search], ['', '', undefined]);
  await click('#reverse');
  await page.mouse.click(...(await point('#flame', 0.6, depth(1))));
  assert.equal(await text('status'), 'leaf: 90 samples (90.00%)');
  await press('c');
  assert.equal(await text('callers'), '60.00%60alpha30.00%30beta');
  await press('ArrowDown', 'Enter');
  assert.deepEqual([await text('status'), await focused()], ['alpha: 60 samples (60.00%)', 'flame']);
  assert.notEqual(await page.evaluate(() => getComputedStyle(document.getElementById('flame')).outlineStyle), 'none');
  assert.equal(await text('callers'), '60.00%60alpha');
  assert.ok((await text('focus-weights')).startsWith('Total 60 samples'));

  await page.evaluate(() => addEventListener('copy', (event) => (window.copied = event.clipboardData.getData('text/plain'))));
  for (const [key, copied] of [['y', 'alpha'], ['s', 'leaf\nalpha']]) {
    await press(key);
    assert.equal(await page.evaluate(() => window.copied), copied);
  }
  await press('Escape');
  assert.deepEqual([(await state()).focus, (await state()).zoom], [undefined, 'leaf;alpha']);
  assert.ok((await all('#legend span')).includes('Process, thread or note'));
  assert.equal((await all('img')).length, 0);
}

async function table({ page, text, open, press, click, all, focused, state, back }) {
  await open('plain.html#table=1');
  assert.deepEqual((await all('#functions .name')).slice(0, 3), ['leaf', 'vfs_read', EVIL]);
  await page.focus('#functions th[data-key=total]');
  await press('Enter');
  assert.deepEqual([(await all('#functions .name'))[0], await focused()], ['main', 'functions: Total']);
  await press('Tab', 'Tab', 'Tab', 'ArrowDown', 'Enter');
  assert.deepEqual([await text('focus'), await focused()], ['leaf', 'functions: 60.00%6090.00%90leaf']);
  await press('Tab');
  assert.equal(await focused(), 'close');
  await press('Tab', 'Tab', 'Tab', 'ArrowDown', 'Enter');
  assert.equal(await text('focus'), 'beta');
  assert.ok((await focused()).startsWith('callers'));
  await press('Tab');
  assert.ok((await focused()).startsWith('callees'));
  await back();
  assert.equal(await text('focus'), 'leaf');
  await click('#show');
  assert.deepEqual([await text('status'), await text('position'), (await state()).table], ['leaf: 60 samples (60.00%)', '1 of 2', undefined]);

  for (const width of [390, 640]) {
    await page.setViewportSize({ width, height: 800 });
    await open('plain.html#table=1&focus=leaf');
    const widths = await page.evaluate(() => ['#functions .name', '#callers .name'].map((own) => document.querySelector(own).offsetWidth));
    assert.ok(widths.every((own) => own > width / 2), String(widths));
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  }
  await page.setViewportSize({ width: 1280, height: 720 });
}

function luminance(colour) {
  const [red, green, blue] = colour.map((level) => ((level / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}

async function search({ page, text, open, press, pixel }) {
  const scrolled = () => page.evaluate(() => document.getElementById('graph').scrollTop);
  await open('deep.html#dark=1');
  await page.fill('#search', 'HashMap\\.(get|put)');
  const [red, green] = await pixel(1, 2 * ROW - 3);
  assert.ok(red > 150 && green < 50, 'a frame that leads to a match has a bar');
  const dimmed = await pixel(600, depth(1));
  assert.ok(dimmed[3] === 255 && (luminance(dimmed) + 0.05) / (luminance([0x11, 0x14, 0x18]) + 0.05) >= 4.5);
  await press('Enter');
  assert.deepEqual([await text('status'), await text('position')], ['HashMap.get: 3 samples (0.30%)', '1 of 2']);
  assert.ok((await scrolled()) > 150 * ROW);
  await press('Enter');
  assert.deepEqual([await text('status'), await scrolled()], ['HashMap.put: 1 sample (0.10%)', 0]);
  await page.fill('#search', 'List$2.next');
  await press('Enter');
  await page.focus('#flame');
  await press('Enter');
  await open(page.url().split('/').pop());
  assert.equal(await text('status'), 'List$2.next: 5 samples (0.50%)');
  assert.ok((await scrolled()) > 150 * ROW);
}

async function comparison({ page, text, open, point, all }) {
  await open('diff.html');
  assert.equal(await text('title'), 'Before: before. After: after');
  await page.mouse.move(...(await point('#flame', 0.95, depth(2))));
  assert.equal(await text('tooltip'), 'gamma0.00% before, 40.00% after: +40.00%');
  await page.fill('#search', 'beta');
  assert.equal(await text('matched'), 'Matched 30.00% before, 0.00% after: -30.00%');
  await open('diff.html#table=1');
  assert.deepEqual((await all('#functions tbody tr')).slice(0, 2), ['+40.00%+40.00%0.00%40.00%gammanew', '-30.00%-30.00%30.00%0.00%vfs_readvanished']);
  const colours = (selector) => page.evaluate((own) => [...document.querySelectorAll(own)].map((found) => found.style.background), selector);
  const [rows, legend] = [await colours('#functions .swatch'), await colours('#legend .swatch')];
  assert.deepEqual(rows.slice(0, 2), [legend[0], legend[4]]);
  await open('filtered.html');
  assert.match(await text('status'), /^all: 100.00% before, 0.\d+% after/);
}

async function time({ page, text, open, press, point, click, all, state, back, matched }) {
  const choose = async (id, part) => page.selectOption(id, (await all(`${id} option`)).find((own) => own.includes(part)));
  await open('timed.html');
  assert.match(await text('title'), /known.*: cpu$/);
  assert.match(await text('origin'), /^on .+ · .*20\d\d.* · [\d.]+ s$/);
  await page.fill('#search', 'shop::');
  assert.ok((await matched()) > 10 && (await matched()) < 90);
  await choose('#process', 'waits');
  assert.equal(await matched(), 0);
  assert.ok((await all('#thread option')).every((own) => !own.includes('known')));
  await page.selectOption('#process', '');
  await choose('#thread', 'known');
  assert.ok((await matched()) > 90);
  await page.focus('#strip');
  await press('ArrowRight', 'End');
  assert.match(await text('empty'), /^No sample is in this selection/);
  await press('Home', 'Shift+ArrowRight');
  assert.ok(Math.abs(Number((await state()).period.split('-')[1]) / Number(/([\d.]+) s$/.exec(await text('origin'))[1]) - 0.12) < 0.01);
  await back();
  assert.deepEqual([(await state()).period, await text('empty')], [undefined, '']);
  await page.selectOption('#thread', '');
  await click('#heat-tab');
  for (const canvas of ['#strip', '#heat']) {
    await page.mouse.move(...(await point(canvas, 0.15, 0.5)));
    await page.mouse.down();
    await page.mouse.move(...(await point(canvas, 0.3, 0.5)));
    await page.mouse.up();
    assert.ok((await matched()) > 95 && (await state()).period);
    await back();
  }
  await click('#lanes-tab');
  assert.ok((await all('#lane-names div')).some((name) => name.startsWith('known')));
  await open('timed.html#hide-native=1&hide-kernel=1&table=1');
  assert.equal((await all('#functions .name'))[0], '[only hidden frames]');
}

async function stalls({ page, text, open, point, click, all, state }) {
  await open('stalls.html#metric=1');
  assert.match(await text('status'), /^all: [\d.]+ m?s /);
  const rows = await all('#stalls tr');
  const index = rows.findIndex((row) => row.includes('GC G1CollectFullTroubles.tidyUp'));
  await click(`#stalls tr:nth-child(${index + 1})`);
  const { period } = await state();
  const [, length] = await all(`#stalls tr:nth-child(${index + 1}) td`);
  assert.equal(await text('status'), `all: ${length} (100.00%)`);
  await click('#reset');
  const middle = period.split('-').reduce((sum, edge) => sum + edge / 2, 0) / Number(/([\d.]+) s$/.exec(await text('period'))[1]);
  await page.mouse.click(...(await point('#marks', middle, 0.5)));
  assert.equal((await state()).period, period);
  await open('stalls.html#table=1');
  assert.ok(!(await all('#functions .name')).slice(0, 3).includes('schedule'));
}

module.exports = async (page) => {
  for (const check of [graph, table, search, comparison, time, stalls]) await check(helpersFor(page));
};
