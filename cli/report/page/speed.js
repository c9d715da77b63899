// The section on speed and memory: for each sweep, a plot for each batch, and the table.

// In the order of the table's columns. Each unit is `step` times the one before it.
const FIGURES = [
  {label: "time", log: true, first: 1e-6, step: 1000, units: [" µs", " ms", " s"]},
  {label: "TFLOP/s", first: 1e12, units: [""]},
  {label: "tokens/s", log: true, first: 1, step: 1000, units: ["", "k", "M", "G"]},
  {label: "GB/s", first: 1e9, units: [""]},
  {label: "peak memory", log: true, first: 1024, step: 1024, units: [" KiB", " MiB", " GiB"]},
].map((figure, column) => ({...figure, column}));
const TEXT_COLUMNS = 3;

function inUnits(value, {first, step, units}) {
  let [x, unit] = [value / first, 0];
  for (; x > 999.5 && unit + 1 < units.length; ++unit) x /= step;
  return Number(x.toPrecision(3)) + units[unit];
}

// Round values that enclose the given ones. A linear axis starts at 0.
function ticksFor(values, figure) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const count = (n, tick) => Array.from({length: n + 1}, (_, i) => tick(i));
  if (!figure.log) {
    const decade = 10 ** Math.floor(Math.log10(most / 5));
    const step = [1, 2, 5, 10].map((x) => x * decade).find((x) => most / x <= 6);
    return count(Math.ceil(most / step), (i) => i * step);
  }
  const base = figure.step === 1024 ? 2 : 10;
  const low = Math.floor(Math.log(least) / Math.log(base));
  const powers = Math.max(Math.ceil(Math.log(most) / Math.log(base)) - low, 1);
  const stride = Math.ceil(powers / 6);
  return count(Math.ceil(powers / stride), (i) => base ** (low + i * stride));
}

// `rows` are those of one batch. A cell that was not timed is a cross above the plot.
function speedPlot(rows, pass, figure, {lengths, ticks}) {
  const [width, height, left, right, top, bottom] = [540, 250, 62, 26, 30, 24];
  const between = (value, [from, to], scale) => (scale(value) - scale(from)) / (scale(to) - scale(from));
  const x = (length) =>
    left + 14 + between(length, [lengths[0], lengths.at(-1)], Math.log) * (width - left - right - 14);
  const y = (value) => height - bottom -
    between(value, [ticks[0], ticks.at(-1)], figure.log ? Math.log : Number) * (height - top - bottom);
  const marks = ticks.map((tick) => [
    svg("line", {class: "grid", x1: left, x2: width - right + 14, y1: y(tick), y2: y(tick)}),
    svg("text", {x: left - 8, y: y(tick) + 4, "text-anchor": "end"}, inUnits(tick, figure))]);
  let free = 0;
  for (const length of lengths) {
    if (x(length) < free) continue;
    free = x(length) + 42;
    marks.push(svg("text", {x: x(length), y: height - 6, "text-anchor": "middle"}, length));
  }
  const valueOf = (row) => row[pass]?.[figure.column];
  const offset = TEXT_COLUMNS + (pass === "forward" ? 0 : FIGURES.length);
  for (const index of distinct(rows.map((row) => row.index))) {
    const own = rows.filter((row) => row.index === index && row.length > 0);
    const colour = colourOf({index});
    // The line breaks where a cell is missing.
    const d = own.map((row, i) => (valueOf(row)
      ? `${i > 0 && valueOf(own[i - 1]) ? "L" : "M"}${x(row.length)},${y(valueOf(row))}` : "")).join("");
    marks.push(svg("path", {d, style: `fill:none;stroke:${colour};stroke-width:2;stroke-linejoin:round`}));
    for (const row of own) {
      const said = svg("title", {}, `${row.name} at length ${row.length}: ` +
                       (row.cells[offset + figure.column] || row.cells[offset] || row.cells[TEXT_COLUMNS]));
      const missing = rows.filter((other) => other.length === row.length && !valueOf(other));
      const at = x(row.length) + (missing.indexOf(row) - (missing.length - 1) / 2) * 11;
      marks.push(valueOf(row)
        ? svg("circle", {cx: x(row.length), cy: y(valueOf(row)), r: 3.5, style: `fill:${colour}`}, said)
        : svg("path", {d: `M${at - 4},10l8,8m0,-8l-8,8`, style: `stroke:${colour};stroke-width:2`}, said));
    }
  }
  return svg("svg", {class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img",
                     "aria-label": `${pass} ${figure.label} against length`}, marks);
}

// The plots of a sweep share their axes.
function speedPlots({rows}, pass, figure) {
  const lengths = distinct(rows.map(({length}) => length)).filter(Boolean).sort((a, b) => a - b);
  const values = rows.map((row) => row[pass]?.[figure.column]).filter(Boolean);
  const batches = distinct(rows.map(({batch}) => batch))
    .map((batch) => rows.filter((row) => row.batch === batch))
    .filter((some) => distinct(some.map(({length}) => length)).filter(Boolean).length > 1);
  if (batches.length === 0 || values.length === 0) return [];
  const axes = {lengths, ticks: ticksFor(values, figure)};
  const series = [...new Map(rows.map((row) => [row.index, row])).values()];
  return [
    html("div", {class: "legend"}, series.map((row) => html("span", {}, dot(colourOf(row)), row.name)),
         values.length < rows.length && html("span", {class: "soft"}, "✕ no figure: the table says why")),
    html("div", {class: "plots"}, batches.map((some) => html("div", {class: "card"},
      html("h3", {}, `batch ${some[0].batch} `,
           html("span", {class: "soft"}, `${pass} ${figure.label} against length`)),
      speedPlot(some, pass, figure, axes))))];
}

function speedRow(row, i, rows) {
  const peers = rows.filter(({batch, length}) => batch === row.batch && length === row.length);
  const first = peers[0] === row;
  const figures = ["forward", "backward"].map((pass, p) => {
    const cells = row.cells.slice(TEXT_COLUMNS + p * FIGURES.length, -1).slice(0, FIGURES.length);
    if (!row[pass]) {
      return cells.length > 0 && html("td", {colspan: FIGURES.length, class: "pass untimed"},
                                      html("span", {class: row.failed ? "alarm" : ""}, cells[0]));
    }
    const times = peers.filter((peer) => peer[pass]).map((peer) => peer[pass][0]);
    const best = times.length > 1 && row[pass][0] === Math.min(...times);
    const [time, spread] = cells[0].split(" ±");
    return [html("td", {class: "pass"}, html(best ? "b" : "span", {}, time.replace("us", "µs")),
                 html("span", {class: "soft spread"}, ` ±${spread}`)),
            cells.slice(1).map((cell) => html("td", {}, cell))];
  });
  return html("tr", {class: first ? "first" : ""},
    [first && row.batch, first && row.length, [dot(colourOf(row)), row.name]]
      .map((cell) => html("td", {}, cell)), figures, html("td", {class: "pass"}, row.cells.at(-1)));
}

function speed() {
  const draw = ({pass, plot}) => data.sweeps.map((sweep) => html("div", {class: "sweep"},
    html("h3", {}, code(sweep.title)),
    speedPlots(sweep, pass ?? "forward", plot ?? FIGURES[0]),
    html("div", {class: "card"},
      html("div", {class: "scroll"}, html("table", {},
        html("thead", {}, html("tr", {}, sweep.columns.map((name) =>
          html("th", {class: /ward$|compared/.test(name) ? "pass" : ""}, name)))),
        html("tbody", {}, sweep.rows.map(speedRow)))),
      sweep.notes.map((note) => html("pre", {class: "soft note"}, note)))));
  const plotted = (pass) => data.sweeps.some((sweep) => speedPlots(sweep, pass, FIGURES[0]).length > 0);
  const passes = ["forward", "backward"].filter(plotted);
  // Rates come first: on an axis of time that spans decades, kernels look alike.
  const [time, rate, ...others] = FIGURES;
  return data.sweeps.length > 0 && section("Speed and memory", data.speedMeaning,
    passes.length > 0 ? {pass: passes, plot: [rate, time, ...others]} : {}, draw);
}
