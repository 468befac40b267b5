// The heat map: a row for each layer, on the axis of the plots across steps.
const HEAT = { row: 15, colours: [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]], infinite: [226, 40, 60] };
const mapsHere = () => data.heat.filter((map) => map.function === seriesOf(state.execution).function);
const mapShown = () => mapsHere().find((map) => map.side === state.side) ?? mapsHere()[0];

// The column of each execution of the function, or NONE.
function heatColumns({ side, pooled, columns }) {
  const position = new Map(Array.from(columns.steps, (step, n) => [step, Math.floor(n / pooled)]));
  return ownSteps().map((e) => position.get(executions[`${side}.step`][e]) ?? NONE);
}

// Shares run from 0 to 1. Magnitudes are logarithmic, and the ends take in the outliers.
function heatScale(cells) {
  if (state.measure === "zeros") return { at: (share) => share, labels: ["0", "0.5", "1"] };
  const every = Math.ceil(cells.length / 20_000) | 1;
  const sample = cells.filter((value, n) => n % every === 0 && value > 0 && value < Infinity).sort();
  const quantile = (share) => Math.log10(sample[Math.round(share * (sample.length - 1))] ?? 1);
  const ends = [Math.max(quantile(0), quantile(0.25) - 3), Math.min(quantile(1), quantile(0.75) + 3)];
  const high = state.measure === "of_limit" ? 0 : Math.ceil(ends[1]);
  const low = high - 2 * Math.max(1, Math.ceil((high - ends[0]) / 2));
  return {
    at: (value) => clamp((Math.log10(value) - low) / (high - low), 0, 1),
    labels: [`≤ ${power(low)}`, power((low + high) / 2), `≥ ${power(high)}`],
  };
}

function heatColour(at) {
  const position = at * (HEAT.colours.length - 1), n = Math.min(Math.floor(position), HEAT.colours.length - 2);
  return HEAT.colours[n].map((from, channel) => from + (HEAT.colours[n + 1][channel] - from) * (position - n));
}

// Goes to the layer's record of largest magnitude in that execution, or else to the execution.
function chooseLayer(layer, execution, side, gesture) {
  const [begin, end] = rowsOf(execution), { min, max, nan, inf } = run[side], text = data.texts.indexOf(layer);
  let best = NONE, most = -1;
  for (let i = begin; i < end; i++) {
    if (sites.layer[siteOf(i, side)] !== text || !has(i, "float") || !isOn(i, state.device)) continue;
    const size = nan[i] || inf[i] ? Infinity : Math.max(-min[i], max[i]);
    if (size > most) [best, most] = [i, size];
  }
  change(best === NONE ? { execution } : { record: best }, gesture);
}

let moveHeatCursor;

function drawHeat() {
  const map = mapShown(), element = $("#heat .plot");
  moveHeatCursor = undefined;
  $("#heat").hidden = !map || ownSteps().length < 2;
  if ($("#heat").hidden) return;
  $("#measure").value = state.measure;
  Object.assign($("#side"), { hidden: mapsHere().length < 2, value: map.side });
  const { layers, side } = map, cells = map.columns[state.measure], width = cells.length / layers.length;
  const longest = layers.reduce((most, layer) => Math.max(most, layer.length), 0);
  element.style.height = `${layers.length * HEAT.row}px`;
  const across = new Across(element, Math.min(7 * longest + 12, element.clientWidth * 0.4), stepAxis);
  const { bins, left } = across, columns = heatColumns(map), scale = heatScale(cells);
  const largest = (layer, from, to) => {
    let [most, at] = [NaN, from];
    for (let item = from; item < to; item++) {
      const value = columns[item] === NONE ? NaN : cells[layer * width + columns[item]];
      if (value > most || Number.isNaN(most)) [most, at] = [value, item];
    }
    return [most, ownSteps()[at]];
  };

  const image = new ImageData(bins.count, layers.length), pixels = new Uint32Array(image.data.buffer);
  const pixel = (colour) => new Uint32Array(Uint8Array.of(...colour, 255).buffer)[0];
  const palette = Array.from({ length: 256 }, (_, n) => pixel(heatColour(n / 255))), infinite = pixel(HEAT.infinite);
  for (let bin = 0; bin < bins.count; bin++) {
    const [from, to] = bins.items(bin);
    for (let layer = 0; layer < layers.length; layer++) {
      const value = largest(layer, from, to)[0];
      if (value >= 0) pixels[layer * bins.count + bin] = value < Infinity ? palette[Math.round(255 * scale.at(value))] : infinite;
    }
  }
  const canvas = html("canvas", { width: bins.count, height: layers.length, style: `left: ${left}px; width: ${across.width}px` });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const names = layers.map((layer) => html("div", {}, html("bdi", {}, layer))), cursor = html("div", { class: "cell" });
  element.replaceChildren(html("div", { class: "layers", style: `width: ${left - 8}px` }, names), canvas, cursor);
  $("#heat-axis").replaceChildren(...across.labels(10));
  $("#heat .ramp").replaceChildren(...scale.labels.map((text) => html("span", {}, text)));
  $("#heat .ramp").style.setProperty("--ramp", HEAT.colours.map((colour) => `rgb(${colour})`).join());
  $("#heat .legend .nan").parentElement.hidden = !cells.includes(Infinity);
  $("#heat .note").textContent = joined([
    !cells.some((value) => value >= 0) && "No layer has such a value.",
    map.pooled > 1 && `Each value is the largest of ${map.pooled} steps.`,
    state.device !== NONE && "The map is of all devices together.",
  ], " ");

  const layerAt = (event) => clamp(Math.floor((event.clientY - element.getBoundingClientRect().top) / HEAT.row), 0, layers.length - 1);
  const selected = () => (siteOf(state.record, side) ? layers.indexOf(textOf(state.record, "layer", side)) : NONE);
  const describe = (layer, from, to) => {
    const [value, e] = largest(layer, from, to), text = value < Infinity ? number(value) : value > 0 ? "NaN or inf" : "no finite value recorded";
    return `${layers[layer]}\nstep ${executions.step[e]}\n${MEASURES.get(state.measure)}: ${text}`;
  };
  const move = (by) => () => chooseLayer(layers[clamp(selected() + by, 0, layers.length - 1)], state.execution, side, "move");
  across.listen({
    describe: (from, to, event) => describe(layerAt(event), from, to),
    choose: (from, to, event) => chooseLayer(layers[layerAt(event)], largest(layerAt(event), from, to)[1], side),
    keys: { ArrowUp: move(-1), ArrowDown: move(1) },
  });
  moveHeatCursor = () => {
    const layer = selected(), { current, count } = stepAxis, size = Math.max(across.slot, 4);
    const [top, height] = layer === NONE ? [0, layers.length] : [layer, 1];
    cursor.hidden = !across.shows(current);
    cursor.style.cssText = `left: ${across.x(current) - size / 2}px; width: ${size}px; top: ${top * HEAT.row}px; height: ${height * HEAT.row}px`;
    element.querySelector(".selected")?.classList.remove("selected");
    names[layer]?.classList.add("selected");
    if (layer !== NONE) reveal(element.parentElement, layer * HEAT.row, HEAT.row);
    Object.assign(element, { ariaValueMax: count - 1, ariaValueNow: current });
    element.ariaValueText = describe(Math.max(0, layer), current, current + 1);
  };
}

const heatReads = () => [executions.series[state.execution], state.device === NONE, state.measure, state.side, state.steps, innerWidth];
view(heatReads, drawHeat);
view(() => [...heatReads(), state.record, state.execution], () => moveHeatCursor?.());
$("#measure").append(...Array.from(MEASURES, ([value, text]) => html("option", { value }, text)));
$("#measure").onchange = ({ target }) => change({ measure: target.value });
$("#side").onchange = ({ target }) => change({ side: target.value });
