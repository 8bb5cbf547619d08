// Opens a file in speedscope itself, and prints the rows of its table of functions.
'use strict';
const fs = require('fs');
const path = require('path');
const { launchChromium } = require('./browsers.js');

(async () => {
  const [name, loader] = [process.argv[2], path.resolve('loader.js')];
  fs.writeFileSync(loader, `speedscope.loadFileFromBase64(${JSON.stringify(name)}, '${fs.readFileSync(name, 'base64')}')`);
  const browser = await launchChromium();
  try {
    const page = await browser.newPage();
    await page.goto(`file://${require.resolve('speedscope/dist/release/index.html')}#localProfilePath=${loader}`);
    await page.getByText('Sandwich').click();
    await page.getByText('Symbol Name').waitFor();
    await page.locator('tr', { hasText: '%' }).first().waitFor();
    for (const row of await page.locator('tr').allInnerTexts()) console.log(row.replace(/\s+/g, ' '));
  } finally {
    await browser.close();
  }
})();
