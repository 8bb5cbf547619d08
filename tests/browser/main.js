// Drives the pages in the working directory in headless Chromium and Firefox. With a page's name, it times that page instead.
'use strict';
const assert = require('assert/strict');
const { launchChromium, launchFirefox } = require('./browsers.js');
const checks = require('./checks.js');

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

async function inBrowser(launching, work) {
  const browser = await launching;
  try {
    const page = await browser.newPage();
    const faults = [];
    page.on('pageerror', (error) => faults.push(error));
    page.on('dialog', (dialog) => faults.push(dialog.message()));
    page.on('request', (request) => request.url().startsWith('file:') || faults.push(request.url()));
    await work(page);
    assert.deepEqual(faults, []);
  } finally {
    await browser.close();
  }
}

(async () => {
  const launching = launchChromium();
  if (process.argv[2]) return inBrowser(launching, (page) => time(page, process.argv[2]));
  await inBrowser(launching, checks);
  return inBrowser(launchFirefox(), checks);
})();
