// The packages are found through NODE_PATH, as they are installed outside the checkout.
const js = require('@eslint/js');
const globals = require('globals');

module.exports = [
  { ignores: ['target/'] },
  js.configs.recommended,
  { files: ['sidecar/**'], languageOptions: { globals: globals.browser } },
  { ignores: ['sidecar/**'], languageOptions: { sourceType: 'commonjs', globals: globals.node } },
  { files: ['tests/browser/**'], languageOptions: { globals: globals.browser } },
];
