// Charts as SVG, drawn to their element's width. charts.py describes their data.

const LONGEST_LABEL = 26;

// The ends of an axis, and its ticks as [place, text].
function axisOf(axis, places, room) {
  if (axis.names?.length) {
    const half = LONGEST_LABEL / 2;
    const short = (n) => (n.length > LONGEST_LABEL ? `${n.slice(0, half)}…${n.slice(-half)}` : n);
    const ticks = axis.names.map((name, at) => [at, short(name)]);
    return { low: ticks.length - 0.5, high: -0.5, ticks };
  }
  const known = places.flat().filter((each) => each !== null);
  const low = known.reduce((a, b) => Math.min(a, b), axis.floats ? Infinity : 0);
  const top = Math.min(known.reduce((a, b) => Math.max(a, b), low), axis.most ?? Infinity);
  const high = top + 0.04 * (top - low) || 1;
  const least = Math.max(((high - low) * 60) / room, axis.log ? 1 : 0);
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high && ticks.length < 50; count++) {
    const shown = axis.log ? 10 ** (count * step) : count * step;
    ticks.push([count * step, Number(shown.toPrecision(6)) + (axis.suffix ?? "")]);
  }
  return { low, high, ticks };
}

function plot(element, { series, x, y }, onClick) {
  const { clientWidth: width, clientHeight: height } = element;
  const marks = series.flatMap((each) => each.marks);
  const [top, bottom] = [y.title ? 22 : 8, height - (x.title ? 38 : 22)];
  const down = axisOf(y, marks.map((mark) => mark[1]), 1.6 * (bottom - top));
  const [left, right] = [12 + 6.6 * Math.max(0, ...down.ticks.map(([, t]) => t.length)), width - 16];
  const across = axisOf(x, marks.map((mark) => mark[0]), Math.max(right - left, 60));
  const scale = ({ low, high }, from, to) => (value) =>
    from + (to - from) * Math.min(1, Math.max(0, (value - low) / (high - low)));
  const [X, Y] = [scale(across, left, right), scale(down, bottom, top)];
  const span = (place, toPixel, whole) => {
    const ends = place === null ? whole : [place].flat().map(toPixel);
    return [Math.min(...ends), Math.max(1.5, Math.max(...ends) - Math.min(...ends))];
  };

  const root = svg("svg", { width, height });
  const label = (x, y, anchor, text) => root.append(svg("text", { x, y, "text-anchor": anchor }, text));
  for (const [at, text] of down.ticks) {
    if (!y.names?.length) root.append(svg("path", { d: `M${left} ${Y(at)}H${right}`, class: "grid" }));
    label(left - 6, Y(at) + 4, "end", text);
  }
  for (const [at, text] of across.ticks) label(X(at), bottom + 16, "middle", text);
  label((left + right) / 2, height - 4, "middle", x.title ?? "");
  label(0, 11, "start", y.title ?? "");

  for (const { shape, colour, marks, radius } of series) {
    const group = root.appendChild(svg("g", { class: shape, style: `color: var(${colour})` }));
    if (shape === "line") {
      group.append(svg("polyline", { points: marks.map(([a, b]) => [X(a), Y(b)]).join(" ") }));
      continue;
    }
    for (const [a, b, text] of marks) {
      const [[x, width], [y, height]] = [span(a, X, [left, right]), span(b, Y, [top, bottom])];
      const dot = { cx: x, cy: b === null ? bottom : y, r: radius };
      const mark = shape === "dot" ? svg("circle", dot) : svg("rect", { x, y, width, height });
      if (text) mark.append(svg("title", {}, text));
      if (onClick) mark.addEventListener("click", () => onClick(Math.round([a].flat()[0])));
      group.append(mark);
    }
  }
  element.replaceChildren(root);
}

// Returns the caption.
function plotHistogram(element, { low, high, counts }, range) {
  const step = (high - low) / counts.length;
  const bars = (clipped) =>
    counts.flatMap((count, at) => {
      const [from, to] = [low + at * step, low + (at + 1) * step];
      const isClipped = Boolean(range) && (to < range[0] || from > range[1]);
      const text = `${count} near ${((from + to) / 2).toPrecision(3)}`;
      return count && isClipped === clipped ? [[[from, to], [-0.3, Math.log10(count)], text]] : [];
    });
  // A range far wider than the values would squeeze them into one line.
  const reach = 3 * (high - low);
  const band = range && [Math.max(range[0], low - reach), Math.min(range[1], high + reach)];
  const series = [
    { shape: "band", colour: "--good", marks: band ? [[band, null]] : [] },
    { shape: "bar", colour: "--accent", marks: bars(false) },
    { shape: "bar", colour: "--bad", marks: bars(true) },
  ];
  plot(element, { series, x: { floats: true }, y: { log: true } });
  if (!range) return "The layer's values, counted on a log scale. They have no fixed range.";
  const beyond = band[0] > range[0] || band[1] < range[1] ? ", which runs far beyond this plot" : "";
  return `Values before rounding, counted on a log scale. The band is the integers' range${beyond}.`;
}
