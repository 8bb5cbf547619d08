// The distribution's browsers, headless.
'use strict';
const { execSync } = require('child_process');
const { chromium, firefox } = require('playwright-core');

const find = (names) => execSync(names.map((name) => `command -v ${name}`).join(' || ')).toString().trim();

exports.launchChromium = () => chromium.launch({ executablePath: process.env.CHROMIUM ?? find(['chromium', 'chromium-browser']) });
// The channel is for a Firefox that has none of Playwright's patches. Playwright 1.66 sends it a command that 153 lacks.
exports.launchFirefox = () => firefox.launch({ channel: 'moz-firefox', executablePath: find(['firefox-esr', 'firefox']) });
