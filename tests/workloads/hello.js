// An HTTP service that does nothing but answer, so that its event loop turns as often as one can.
const server = require('node:http').createServer((_, response) => response.end('hello'));
server.listen(0, '127.0.0.1', () => console.log('ready', server.address().port));
