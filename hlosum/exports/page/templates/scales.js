// A scale maps a value to a height from 0 to 1, and has ticks. No value is moved to fit it.
const power = (exponent) => (exponent >= -1 && exponent < 3 ? String(10 ** exponent) : `1e${exponent}`);

// The powers of ten around the magnitudes of some arrays' values.
function decades(arrays) {
  let low = Infinity, high = 0;
  for (const array of arrays) {
    for (const value of array) {
      const size = Math.abs(value);
      if (size > 0 && size < Infinity) [low, high] = [Math.min(low, size), Math.max(high, size)];
    }
  }
  return high ? [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))] : null;
}

function logScale(arrays) {
  let [low, high] = decades(arrays) ?? [-8, 0];
  const step = Math.max(1, Math.ceil((high - low) / 5));
  high = step * Math.ceil(high / step);
  low = Math.min(step * Math.floor(low / step), high - 2 * step);
  const ticks = [];
  for (let e = low; e <= high; e += step) ticks.push([(e - low) / (high - low), power(e)]);
  return { ticks, at: (value) => (Math.log10(value) - low) / (high - low) };
}

// Logarithmic on both sides, and linear between the two ticks that are nearest to zero.
function signedScale(arrays) {
  const TICKS = 3, [low, high] = decades(arrays) ?? [0, 0];
  const step = Math.max(1, Math.ceil((high - Math.max(low, Math.min(high, 0) - 1)) / (TICKS - 1)));
  const least = high - (TICKS - 1) * step, ticks = [[0.5, "0"]];
  for (let n = 1; n <= TICKS; n++) {
    const text = power(least + (n - 1) * step);
    ticks.push([0.5 + n / (2 * TICKS), text], [0.5 - n / (2 * TICKS), `-${text}`]);
  }
  const at = (value) => {
    const above = Math.log10(Math.abs(value)) - least;
    return 0.5 + (Math.sign(value) * (above < 0 ? 10 ** above : 1 + above / step)) / (2 * TICKS);
  };
  return { ticks, at };
}
