// The dataflow around the selected row: its operands to the left, and its users to the right.
const NODE = { gap: 34, least: 190, most: 250, line: 15, listed: 4, more: 24, button: 28 };
const NODE_HEIGHT = (2 + RUNS.length) * NODE.line + 10;
let opened = new Map(); // how many rows each layer lists, by its distance from the selection

// What is wrong comes first, and then what is on the selection's device.
function flowLayers(depth) {
  const seen = new Set([state.record]), device = rows.device[state.record];
  const urgency = (i) => 4 * has(i, "marked") + 2 * isAlarming(i) + isOn(i, device);
  const layers = [{ at: 0, listed: [state.record], more: 0 }];
  const next = (at, found) => {
    const ranked = Array.from({ length: 8 }, () => []), taken = new Uint8Array(HELD);
    for (const i of seen) taken[i] = 1;
    for (const i of found) {
      if (!taken[i]) ranked[7 - urgency(i)].push(i);
      taken[i] = 1;
    }
    const all = [].concat(...ranked), listed = all.slice(0, opened.get(at) ?? NODE.listed);
    for (const i of listed) seen.add(i);
    return { at, listed, more: all.length - listed.length };
  };
  for (let at = 1; at <= depth; at++) {
    layers.unshift(next(-at, layers[0].listed.flatMap(operandsOf)));
    layers.push(next(at, layers.at(-1).listed.flatMap(usersOf)));
  }
  return layers;
}

function flowNode(i, style) {
  const line = (left, right, kind) => html("span", { class: kind }, html("span", {}, left), html("span", {}, right));
  const attributes = {
    class: `node ${tone(i)}`, style, "aria-current": i === state.record, onclick: () => select(i),
    title: joined([titleOf(i), textOf(i, "type"), textOf(i, "stack"), textOf(i, "code")], "\n"),
  };
  const shown = (side) => (siteOf(i, side) ? values(i, side) : "no counterpart");
  return html("button", attributes,
    line(opOf(i), COMPARES && comparison(i), "op"),
    line(textOf(i, "source") || textOf(i, "name"), whereOf(i)),
    RUNS.length > 1 ? RUNS.map((side) => line(html("b", { class: side }, side), shown(side))) : line(textOf(i, "type"), shown("a")));
}

function drawFlow(focus = "[aria-current]") {
  const root = $("#graph"), room = root.parentElement.clientWidth;
  $("#flow").hidden = selection() === NONE;
  if (selection() === NONE) return;
  const depth = room >= 5 * NODE.least + 4 * NODE.gap ? 2 : 1, count = 2 * depth + 1, down = NODE_HEIGHT + 8;
  const width = clamp(Math.floor((room - 4 - (count - 1) * NODE.gap) / count), NODE.least, NODE.most);
  const layers = flowLayers(depth), tall = ({ listed, more }) => listed.length * down + (more ? NODE.button : 0);
  const height = Math.max(...layers.map(tall)), centred = Math.min(height, NODE.listed * down + NODE.button);
  const place = new Map(), parts = [];
  for (const layer of layers) {
    const x = 2 + (layer.at + depth) * (width + NODE.gap), top = 3 + Math.max(0, centred - tall(layer)) / 2;
    const style = (n) => `left: ${x}px; top: ${top + n * down}px; width: ${width}px`;
    layer.listed.forEach((i, n) => {
      place.set(i, [x, top + n * down + NODE_HEIGHT / 2]);
      parts.push(filled(flowNode(i, `${style(n)}; height: ${NODE_HEIGHT}px`), { "data-at": `${layer.at}:${n}` }, []));
    });
    const open = () => {
      opened.set(layer.at, layer.listed.length + NODE.more);
      drawFlow(`[data-at="${layer.at}:${layer.listed.length}"]`);
    };
    if (layer.more) parts.push(html("button", { class: "more", style: style(layer.listed.length), onclick: open }, `and ${grouped(layer.more)} more`));
  }
  const arrows = [...place].flatMap(([i, [x, y]]) => operandsOf(i).filter((k) => place.get(k)?.[0] < x).map((operand) => {
    const from = place.get(operand)[0] + width, level = place.get(operand)[1], middle = (from + x) / 2;
    return svg("path", { class: tone(operand), d: `M${from} ${level}C${middle} ${level} ${middle} ${y} ${x} ${y}m-6 -4l6 4l-6 4` });
  }));
  root.style.cssText = `width: ${count * (width + NODE.gap) - NODE.gap + 4}px; height: ${height}px`;
  refill(root, [svg("svg", { "aria-hidden": true }, arrows), ...parts], focus);
  root.parentElement.scrollLeft = (root.offsetWidth - room) / 2;
  $("#flow .note").hidden = ![...place.keys()].some((i) => has(i, "cut"));
}

// Left and right follow the dataflow. Up and down move the focus within a layer.
$("#graph").onkeydown = (event) => {
  const [at, n] = (event.target.dataset.at ?? "0:0").split(":").map(Number);
  const node = (layer, position) => $(`#graph [data-at="${layer}:${position}"]`);
  onKey(event, {
    ArrowLeft: () => node(-1, 0)?.click(),
    ArrowRight: () => node(1, 0)?.click(),
    ArrowUp: () => node(at, n - 1)?.focus(),
    ArrowDown: () => node(at, n + 1)?.focus(),
  });
};

view(() => [selection(), innerWidth], () => {
  opened = new Map();
  $("#flow").hidden = false; // so that it can be measured
  drawFlow();
});
