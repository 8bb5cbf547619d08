// For source maps: the tests know the line of each function.
function priceBasket(items: number): number {
  let sum = 1;
  for (let i = 0; i < items; i++) sum = (Math.imul(sum, 31) + i) | 0;
  return sum;
}

const applyDiscount = (items: number): number => priceBasket(items) >> 1;

class Checkout {
  total: number;
  constructor(items: number) {
    this.total = applyDiscount(items);
  }
}

function serveCustomers(seconds: number): number {
  let sum = 0;
  console.log('ready');
  for (const end = Date.now() + seconds * 1000; Date.now() < end; ) sum += new Checkout(2_000_000).total;
  return sum;
}

console.log(serveCustomers(Number(process.argv[2])));
