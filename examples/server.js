// An HTTP service worth profiling. Usage: node server.js [PORT]
'use strict';
const crypto = require('crypto');
const http = require('http');
const zlib = require('zlib');

/** @typedef {{id: number, name: string, price: number}} Product */

/** @type {Product[]} */
const CATALOGUE = Array.from({ length: 1000 }, (_, id) => ({ id, name: `product ${(id * 7919) % 1000}`, price: (id * 31) % 500 }));

/** @param {string} word */
function search(word) {
  return CATALOGUE.filter((product) => product.name.includes(word)).sort((a, b) => a.price - b.price);
}

/**
 * @param {http.IncomingMessage} request
 * @param {http.ServerResponse} response
 */
function handle(request, response) {
  const word = new URL(request.url ?? '/', 'http://localhost').searchParams.get('q') ?? '7';
  const body = JSON.stringify(search(word).slice(0, 40));
  response.setHeader('ETag', crypto.createHash('sha256').update(body).digest('hex'));
  response.setHeader('Content-Encoding', 'gzip');
  response.end(zlib.gzipSync(body));
}

const server = http.createServer(handle).listen(Number(process.argv[2] ?? 8080), '127.0.0.1', () => {
  console.log(`ready ${/** @type {import('net').AddressInfo} */ (server.address()).port}`);
});
