// Elements, plots and heat maps. Every text goes in as a text node, never as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const colourOf = (kernel) => `var(--k${kernel.index % 6})`;
const dot = (colour) => html("i", {class: "dot", style: `background:${colour}`});

// In the order of a tally's counts.
const OUTCOMES = [["passed", "var(--pass)"], ["weak", "var(--weak)"], ["failed", "var(--fail)"],
                  ["known", "var(--gap)"], ["refused", "var(--refused)"]];

function tallyBar(counts) {
  const said = counts.flatMap((count, i) => (count ? `${count} ${OUTCOMES[i][0]}` : []));
  return html("div", {class: "bar", title: said.join(", ")}, counts.map((count, i) =>
    count > 0 && html("i", {style: `flex:${count};background:${OUTCOMES[i][1]}`})));
}

// A point is [size, mean error, worst error, mean bound, cases, failed]. Both axes are logarithmic;
// `decades` are the first and last power of ten on the vertical one.
function errorPlot(series, dimension, decades) {
  const [width, height, left, right, top, bottom] = [540, 215, 44, 14, 10, 24];
  const octaves = series.flatMap(({points}) => points.map(([size]) => Math.log2(size)));
  const first = Math.floor(Math.min(...octaves));
  const last = Math.max(Math.ceil(Math.max(...octaves)), first + 1);
  const [low, high] = decades;
  const x = (size) => left + (Math.log2(size) - first) / (last - first) * (width - left - right);
  const y = (error) => top + (high - Math.log10(error)) / (high - low) * (height - top - bottom);
  const marks = [];
  for (let decade = low; decade <= high; decade += Math.ceil((high - low) / 7)) {
    const at = y(10 ** decade);
    marks.push(svg("line", {class: "grid", x1: left, x2: width - right, y1: at, y2: at}),
               svg("text", {x: left - 8, y: at + 4, "text-anchor": "end"}, `1e${decade}`));
  }
  for (let octave = first; octave <= last; octave += Math.ceil((last - first) / 10)) {
    marks.push(svg("text", {x: x(2 ** octave), y: height - 6, "text-anchor": "middle"}, 2 ** octave));
  }
  for (const [i, {kernel, points}] of series.entries()) {
    // Kernels with equal errors would hide each other.
    const dodged = (size) => x(size) + (i - (series.length - 1) / 2) * Math.min(6, 18 / series.length);
    const colour = colourOf(kernel);
    const line = (column, style) => svg("polyline", {
      points: points.map((p) => `${dodged(p[0])},${y(p[column])}`).join(" "),
      style: `fill:none;stroke:${colour};stroke-linejoin:round;${style}`});
    marks.push(line(3, "stroke-dasharray:5 4;opacity:.8"), line(1, "stroke-width:2"));
    for (const [size, mean, worst, bound, cases, failed] of points) {
      const [at, tip] = [dodged(size), y(worst)];
      const said = `${kernel.name}: ${cases} cases near ${dimension}=${size}, ${failed} failed\n` +
        `mean ${mean.toExponential(1)}, worst ${worst.toExponential(1)}, bound ${bound.toExponential(1)}`;
      marks.push(svg("g", {}, svg("title", {}, said),
        svg("path", {d: `M${at},${y(mean)}V${tip}m-3,0h6M${at - 3},${y(bound)}h6`,
                     style: `stroke:${colour};opacity:.5`}),
        svg("circle", {cx: at, cy: y(mean), r: 3.2, style: `fill:${colour}`}),
        failed > 0 && svg("path", {d: `M${at - 4},${tip - 4}l8,8m0,-8l-8,8`,
                                   style: "stroke:var(--fail);stroke-width:2"})));
    }
  }
  return svg("svg", {class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img",
                     "aria-label": `error against ${dimension}`}, marks);
}

// Level 16 is the bound, and each level is a factor of √2.
function heatColour(level) {
  return level <= 16
    ? `color-mix(in srgb, var(--cool) ${level * 4}%, var(--code))`
    : `color-mix(in srgb, var(--hottest) ${Math.min(100, (level - 17) * 8)}%, var(--hot))`;
}

function heatMap(tensor, {cells, rows, columns}) {
  const [left, top, side] = [42, 16, 184];
  const [across, down] = [side / cells[0].length, side / cells.length];
  const paths = new Map();
  cells.forEach((row, i) => [...row].forEach((letter, j) => {
    const cell = `M${left + j * across},${top + i * down}h${across}v${down}h${-across}z`;
    paths.set(letter, (paths.get(letter) ?? "") + cell);
  }));
  const label = (x, y, anchor, text) => svg("text", {x, y, "text-anchor": anchor}, text);
  return html("figure", {},
    svg("svg", {class: "heat", viewBox: `0 0 230 ${top + side + 2}`, role: "img",
                "aria-label": `where ${tensor} is wrong`, "shape-rendering": "crispEdges"},
      [...paths].map(([letter, d]) =>
        svg("path", {d, style: `fill:${heatColour(letter.charCodeAt(0) - 65)}`})),
      svg("rect", {class: "grid", x: left, y: top, width: side, height: side, fill: "none"}),
      label(left, 11, "start", columns > 1 ? "d=0" : ""),
      svg("text", {x: left + side / 2, y: 11, "text-anchor": "middle",
                   style: "fill:var(--ink);font-weight:700"}, tensor),
      label(left + side, 11, "end", columns > 1 ? columns - 1 : ""),
      label(left - 5, top + 10, "end", "t=0"),
      label(left - 5, top + side, "end", rows > 1 ? rows - 1 : "")));
}

function heatLegend() {
  const ramp = (from, to) => html("i", {
    class: "ramp", style: `background:linear-gradient(90deg,${heatColour(from)},${heatColour(to)})`});
  return html("div", {class: "key"},
    html("div", {}, ramp(0, 16), "within the bound"),
    html("div", {}, ramp(17, 30), "beyond it, 1× to 100× or more"),
    html("div", {}, "Tokens down, channels across; the worst of all sequences and heads."));
}
