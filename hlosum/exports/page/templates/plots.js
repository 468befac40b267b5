// The plots of errors and of ranges. Both kinds are drawn along the program and across steps.
const PLOT = { height: 190, left: 58, top: 22, strip: 8 };

class Plot {
  // `strips` are the labels of the rows of colour under it. `ceiling` is that of a row above it.
  constructor(element, axis, scale, strips, ceiling) {
    const across = (this.across = new Across(element, PLOT.left, axis));
    this.top = PLOT.top + (ceiling ? 20 : 0);
    this.floor = PLOT.height - 28 - strips.length * (PLOT.strip + 3);
    this.y = (value) => this.height(scale.at(value));
    const label = (y, text, kind = "y") => svg("text", { class: kind, x: PLOT.left - 6, y }, text);
    const rule = (y) => svg("path", { class: "rule", d: `M${PLOT.left} ${y}h${across.width}` });
    this.parts = [
      ...scale.ticks.flatMap(([at, text]) => [rule(this.height(at)), label(this.height(at), text)]),
      ...(ceiling ? [rule(PLOT.top), label(PLOT.top, ceiling, "band")] : []),
      ...strips.map((text, n) => label(this.stripAt(n) + PLOT.strip / 2, text, "band")),
      ...across.labels(PLOT.height - 8),
    ];
  }

  height(at) {
    return this.floor - at * (this.floor - this.top);
  }

  stripAt(n) {
    return this.floor + 10 + n * (PLOT.strip + 3);
  }

  // One path, with a box for each column for which `extent` gives a top and a height.
  boxes(kind, extent, size, shift = 0) {
    const { left, slot, bins } = this.across;
    let d = "";
    for (let bin = 0; bin < bins.count; bin++) {
      const [top, height] = extent(bin) || [], x = left + (bin + 0.5) * slot + shift - size / 2;
      if (height) d += `M${x.toFixed(2)} ${top.toFixed(2)}h${size.toFixed(2)}v${height.toFixed(2)}h${-size.toFixed(2)}z`;
    }
    if (d) this.parts.push(svg("path", { class: `fill ${kind}`, d }));
  }

  spans(kind, { low, high }, size, shift) {
    const extent = (bin) => [this.y(high[bin]) - 1.25, this.y(low[bin]) - this.y(high[bin]) + 2.5];
    this.boxes(kind, (bin) => low[bin] <= high[bin] && extent(bin), size, shift);
  }

  // Later kinds cover earlier ones.
  flags(bins, kinds, top, height, size = this.across.slot + 0.2) {
    for (const [flag, kind] of kinds) this.boxes(kind, (bin) => bins.flags[bin] & FLAG[flag] && [top, height], size);
  }

  hatch(lacking, top, bottom) {
    this.boxes("lacking", (bin) => lacking[bin] && [top, bottom - top], this.across.slot);
  }

  // `pins` are items with their labels.
  finish(pins) {
    const { element, left, width } = this.across, cursor = svg("path", { class: "cursor" });
    for (const [item, text] of pins.filter(([item]) => this.across.shows(item))) {
      const x = this.across.x(item);
      this.parts.unshift(svg("path", { class: "pin", d: `M${x} 15V${this.floor + 6}` }));
      this.parts.push(svg("text", { class: "pin", x: clamp(x, left + 20, left + width - 20), y: 7 }, text));
    }
    element.replaceChildren(svg("svg", { height: PLOT.height, "aria-hidden": true }, this.parts, cursor));
    this.across.listen();
    return () => {
      const { current, count, describe } = this.across.axis, shown = this.across.shows(current);
      cursor.setAttribute("d", shown ? `M${this.across.x(current)} 15V${PLOT.height - 17}` : "");
      Object.assign(element, { ariaValueMax: count - 1, ariaValueNow: Math.max(0, current) });
      element.ariaValueText = current === NONE ? "" : describe(current, current + 1);
    };
  }
}

const barWidth = (slot, share) => clamp(slot * (slot < 5 && share > 0.5 ? 1.05 : share), 2, 24 * share);

// `own` has the selected site's bins, to draw over those of whole steps.
function errorPlot(element, axis, bins, own) {
  const all = [bins, own].filter(Boolean).flatMap(({ differs, close }) => [differs, close]);
  const ceiling = bins.flags.some((flags) => flags & (FLAG["error-nan"] | FLAG["error-inf"])) && "NaN, inf";
  const plot = new Plot(element, axis, logScale(all.flatMap(({ low, high }) => [low, high])), [""], ceiling);
  const { slot } = plot.across, strip = plot.stripAt(0), pale = own ? " pale" : "";
  if (own) plot.hatch(bins.lacking, plot.floor + 2, strip - 2);
  else plot.hatch(bins.lacking, PLOT.top - 6, strip + PLOT.strip);
  for (const kind of ["close", "differs"]) plot.spans(`${kind} span${pale}`, bins[kind], barWidth(slot, 0.8));
  for (const kind of own ? ["close", "differs"] : []) plot.spans("own span", own[kind], barWidth(slot, 0.4));
  plot.flags(bins, [["error-inf", "inf top"], ["error-nan", "nan top"]], PLOT.top - 4, 8, barWidth(slot, 0.8));
  plot.flags(bins, ["uncompared", "same", "close", "differs"].map((flag) => [flag, `${flag} strip`]), strip, PLOT.strip);
  plot.flags(bins, [["uncompared", "uncompared strip"]], strip + PLOT.strip - 3, 3);
  return plot;
}

function rangePlot(element, axis, bins, own) {
  const all = [bins, own].filter(Boolean).flatMap((each) => SIDES.flatMap((side) => [each[side].low, each[side].high]));
  const plot = new Plot(element, axis, signedScale(all), RUNS.length > 1 ? RUNS : [""]);
  const { slot } = plot.across, apart = COMPARES && slot >= 6, size = barWidth(slot, apart ? 0.4 : 0.8);
  if (own) plot.hatch(bins.lacking, plot.floor + 2, plot.stripAt(0) - 2);
  else plot.hatch(bins.lacking, PLOT.top - 6, plot.stripAt(RUNS.length) - 3);
  for (const [each, kind] of own ? [[bins, "pale"], [own, "own"]] : [[bins, "all"]]) {
    const thin = each === own && !apart ? barWidth(slot, 0.4) : size;
    plot.spans(`a span ${kind}`, each.a, thin, apart ? -size / 2 : 0);
    if (apart) plot.spans(`b span ${kind}`, each.b, size, size / 2);
    // With no room for two bars, b's ends are marked on a's.
    for (const end of COMPARES && !apart ? [each.b.low, each.b.high] : []) {
      plot.spans(`b span ${kind}`, { low: end.map((value, bin) => (each.b.low[bin] <= each.b.high[bin] ? value : NaN)), high: end }, thin);
    }
  }
  RUNS.forEach((side, n) => {
    const kinds = [[side, `finite strip-${side}`], [`non-finite-${side}`, `inf strip-${side}`], [`nan-${side}`, `nan strip-${side}`]];
    plot.flags(bins, kinds, plot.stripAt(n), PLOT.strip);
  });
  return plot;
}

// The error and the range plots along one axis. `binned` gets a way to make empty bins, and
// returns them filled. Each is drawn again when `reads` changes, and its cursor on every change.
function plotPair(name, axis, { shown, reads, binned, pins }) {
  const kinds = [["error", errorPlot, COMPARES], ["range", rangePlot, data.measured]].filter(([, , wanted]) => wanted);
  let cursors = [];
  // Showing one plot narrows another, so all are shown before any is measured.
  views.unshift(() => kinds.forEach(([kind]) => ($(`#${name}-${kind}`).hidden = !shown())));
  view(() => [shown(), innerWidth, ownSteps().length > 1, state.device, state[axis.zoom], ...reads()], () => {
    let bins;
    cursors = (shown() ? kinds : []).map(([kind, draw]) => {
      const element = $(`#${name}-${kind} .plot`);
      bins ??= binned(new Across(element, PLOT.left, axis).newBins);
      return draw(element, axis, ...bins).finish(pins());
    });
  });
  views.push(() => cursors.forEach((move) => move()));
}
