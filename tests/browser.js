// Drives the pages in the working directory in headless Chromium. With a page's name, it times that page instead.
'use strict';
const assert = require('assert/strict');
const { execSync } = require('child_process');
const { chromium } = require('playwright-core');

const EVIL = '</script><img src=x onerror=alert(1)>';
const ROW = 18;

async function check(page) {
  const text = (id) => page.locator(`#${id}`).textContent();
  const open = (name) => page.goto(`file://${process.cwd()}/${name}`);
  const at = async (share, depth) => ({ position: { x: (await page.locator('#flame').boundingBox()).width * share, y: (depth + 0.5) * ROW } });

  await open('plain.html');
  assert.equal(await text('title'), EVIL);
  await page.hover('#flame', await at(0.05, 2));
  assert.ok((await text('tooltip')).startsWith(`${EVIL}10 samples`));
  await page.click('#flame', await at(0.85, 2));
  assert.equal(await text('status'), 'beta: 30 samples (30.00%)');
  await page.reload();
  assert.equal(await text('status'), 'beta: 30 samples (30.00%)');
  await page.keyboard.press('Escape');
  await page.fill('#search', 'l[e]af|alpha');
  assert.equal(await text('matched'), 'Matched 90 samples (90.00%)');
  await page.fill('#search', 'vfs');
  await page.click('#hide-kernel');
  assert.equal(await text('matched'), 'Matched 0 samples (0.00%)');
  await page.click('#reset');
  await page.click('#reverse');
  await page.click('#flame', await at(0.6, 1));
  assert.equal(await text('status'), 'leaf: 90 samples (90.00%)');
  await page.keyboard.press('c');
  assert.equal(await text('callers'), '60.00%60alpha30.00%30beta');
  for (const key of ['ArrowDown', 'Enter']) await page.keyboard.press(key);
  assert.equal(await text('status'), 'alpha: 60 samples (60.00%)');
  for (const key of ['Escape', 't', 'd']) await page.keyboard.press(key);
  const names = () => page.locator('#functions tbody td:nth-child(5)').allTextContents();
  assert.deepEqual((await names()).slice(0, 2), ['leaf', EVIL]);
  await page.click('th:text("Total")');
  assert.equal((await names())[0], 'main');
  assert.equal(await page.locator('img').count(), 0);
  assert.equal(await page.locator('html.dark').count(), 1);

  await open('diff.html');
  await page.fill('#search', 'beta');
  assert.equal(await text('matched'), 'Matched 30.00% before, 0.00% after: -30.00%');

  await open('timed.html');
  const matched = async () => Number(/\(([\d.]+)%/.exec(await text('matched'))[1]);
  await page.fill('#search', 'shop::');
  assert.ok((await matched()) > 10 && (await matched()) < 90);
  await page.selectOption('#process', await page.locator('#process option', { hasText: 'waits' }).textContent());
  assert.equal(await matched(), 0);
  await page.selectOption('#process', '');
  await page.selectOption('#thread', await page.locator('#thread option', { hasText: 'known' }).textContent());
  assert.ok((await matched()) > 90);
  await page.selectOption('#thread', '');
  const { x, y, width } = await page.locator('#strip').boundingBox();
  await page.mouse.move(x + width * 0.15, y + 20);
  await page.mouse.down();
  await page.mouse.move(x + width * 0.35, y + 20);
  await page.mouse.up();
  assert.ok((await matched()) > 95 && page.url().includes('period='));
}

async function time(page, name) {
  await page.goto(`file://${process.cwd()}/${name}`);
  await page.waitForFunction(() => document.getElementById('status').textContent);
  console.log(`draw ${await page.evaluate(() => performance.now() / 1000)}`);
  const zoom = () => {
    const [flame, start] = [document.getElementById('flame'), performance.now()];
    const { left, top } = flame.getBoundingClientRect();
    flame.dispatchEvent(new MouseEvent('click', { clientX: left + 300, clientY: top + 18 * 3.5 }));
    return (performance.now() - start) / 1000;
  };
  console.log(`zoom ${await page.evaluate(zoom)}`);
}

(async () => {
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? execSync('command -v chromium || command -v chromium-browser').toString().trim() });
  try {
    const page = await browser.newPage({ offline: true });
    const faults = [];
    page.on('pageerror', (error) => faults.push(error));
    page.on('dialog', (dialog) => faults.push(dialog.message()));
    await (process.argv[2] ? time(page, process.argv[2]) : check(page));
    assert.deepEqual(faults, []);
  } finally {
    await browser.close();
  }
})();
