// A plot's horizontal axis, and all that the pointer and the keyboard do along it.
//
// An axis has: a `unit`; `count` items, of which `current` is chosen; the name of its `zoom`
// in the state; the number of its `first` item, and label(item);
// describe(from, to) and choose(from, to) for the items of one column; and move(by).
const RIGHT = 10, DRAG = 5, LEAST_ITEMS = 2;
const spanOf = (axis) => state[axis.zoom] ?? [0, axis.count];

function zoomTo(axis, from, to, gesture) {
  const length = clamp(Math.round(to - from), LEAST_ITEMS, Infinity);
  from = clamp(Math.round(from), 0, axis.count - length);
  change({ [axis.zoom]: length < axis.count ? [from, from + length] : null }, gesture);
}

function zoomBy(axis, factor) {
  const [from, to] = spanOf(axis), length = factor < 1 ? (to - from) * factor : Math.ceil((to - from) * factor);
  const centre = axis.current >= from && axis.current < to ? axis.current + 0.5 : (from + to) / 2;
  zoomTo(axis, centre - length / 2, centre + length / 2, "zoom");
}

listeners.push(() => ($("#tip").hidden = true));

// Where items lie across a plot, whose columns start at `left`.
class Across {
  constructor(element, left, axis) {
    Object.assign(this, { element, left, axis, width: Math.max(1, element.clientWidth - left - RIGHT) });
    this.newBins = () => new Bins(spanOf(axis), Math.floor(this.width / 2));
    this.bins = this.newBins();
    this.slot = this.width / this.bins.count;
  }

  x(item) {
    return this.left + (this.bins.of(item) + 0.5) * this.slot;
  }

  shows(item) {
    return item >= this.bins.from && item < this.bins.to;
  }

  itemsAt(event) {
    const x = event.clientX - this.element.getBoundingClientRect().left - this.left;
    return this.bins.items(clamp(Math.floor(x / this.slot), 0, this.bins.count - 1));
  }

  labels(y) {
    const { from, to } = this.bins, rough = Math.max(1, (to - from) / Math.max(2, this.width / 75));
    const unit = 10 ** Math.floor(Math.log10(rough)), made = [svg("text", { class: "band", x: this.left - 12, y }, this.axis.unit)];
    const every = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
    const { first } = this.axis;
    for (let item = Math.ceil((first + from) / every) * every - first; item < to; item += every) {
      const x = this.x(item), text = this.axis.label(item);
      if (x + 3 * text.length < this.left + this.width + RIGHT) made.push(svg("text", { class: "x", x, y }, text));
    }
    return made;
  }

  // `describe` and `choose` get the items and the event, and default to the axis's own.
  listen({ describe = this.axis.describe, choose = this.axis.choose, keys = {} } = {}) {
    const { element, axis } = this, tip = $("#tip"), band = $("#band");
    let pressed;
    const dragged = (event) => pressed && Math.abs(event.clientX - pressed.clientX) > DRAG;
    element.onpointerdown = (event) => {
      pressed = event.button === 0 && event;
      if (pressed) element.setPointerCapture(event.pointerId);
    };
    element.onpointermove = (event) => {
      Object.assign(tip, { hidden: false, textContent: describe(...this.itemsAt(event), event) });
      tip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - tip.offsetWidth - 20)}px`;
      tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight)}px`;
      band.hidden = !dragged(event);
      if (band.hidden) return;
      const { top, height } = element.getBoundingClientRect(), left = Math.min(event.clientX, pressed.clientX);
      band.style.cssText = `top: ${top}px; height: ${height}px; left: ${left}px; width: ${Math.abs(event.clientX - pressed.clientX)}px`;
    };
    element.onpointerleave = element.onpointercancel = () => (pressed = !(tip.hidden = band.hidden = true));
    element.onpointerup = (event) => {
      const [start, zooms] = [pressed, dragged(event)];
      pressed = !(band.hidden = true);
      if (!start) return;
      const items = [...this.itemsAt(start), ...this.itemsAt(event)];
      if (zooms) zoomTo(axis, Math.min(...items), Math.max(...items));
      else choose(...this.itemsAt(event), event);
    };
    const actions = {
      ArrowLeft: () => axis.move(-1),
      ArrowRight: () => axis.move(1),
      Home: () => axis.move(-Infinity),
      End: () => axis.move(Infinity),
      "+": () => zoomBy(axis, 1 / 2),
      "=": () => zoomBy(axis, 1 / 2),
      "-": () => zoomBy(axis, 2),
      Escape: () => change({ [axis.zoom]: null }),
      ...keys,
    };
    element.onkeydown = (event) => onKey(event, actions);
    const out = element.closest("section").querySelector(".zoom-out");
    Object.assign(out, { hidden: !state[axis.zoom], onclick: () => (actions.Escape(), element.focus()) });
  }
}
