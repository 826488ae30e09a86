// Implements the subset of CanvasRenderingContext2D that paint.js uses, and records the calls as SVG.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
// biome-ignore lint/suspicious/noControlCharactersInRegex: the pattern matches the characters that XML 1.0 forbids
const INVALID_XML_CHARACTERS = /[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]/g;

function createSvgElement(tagName, attributes) {
  const element = document.createElementNS(SVG_NAMESPACE, tagName);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  return element;
}

const formatArc = (radius, signX, signY) => `a${radius},${radius} 0 0 1 ${signX * radius},${signY * radius}`;

export class SvgRecorder {
  globalAlpha = 1;
  #lineDash = [];
  #pathData = "";
  #root;
  #currentGroup;

  constructor(width, height) {
    this.#root = createSvgElement("svg", { width, height, viewBox: `0 0 ${width} ${height}` });
    this.#currentGroup = this.#root;
  }

  #appendShape(tagName, attributes) {
    const opacity = this.globalAlpha < 1 ? this.globalAlpha : null;
    return this.#currentGroup.appendChild(createSvgElement(tagName, { ...attributes, opacity }));
  }

  setTransform(...matrix) {
    this.#currentGroup = this.#root.appendChild(createSvgElement("g", { transform: `matrix(${matrix})` }));
  }

  setLineDash(segments) {
    this.#lineDash = segments;
  }

  beginPath() {
    this.#pathData = "";
  }

  moveTo(x, y) {
    this.#pathData += `M${x},${y}`;
  }

  lineTo(x, y) {
    this.#pathData += `L${x},${y}`;
  }

  bezierCurveTo(...coordinates) {
    this.#pathData += `C${coordinates}`;
  }

  roundRect(x, y, width, height, radii) {
    const [topLeft, topRight, bottomRight, bottomLeft] = Array.isArray(radii) ? radii : [radii, radii, radii, radii];
    this.moveTo(x + topLeft, y);
    this.#pathData += `H${x + width - topRight}${formatArc(topRight, 1, 1)}`;
    this.#pathData += `V${y + height - bottomRight}${formatArc(bottomRight, -1, 1)}`;
    this.#pathData += `H${x + bottomLeft}${formatArc(bottomLeft, -1, -1)}`;
    this.#pathData += `V${y + topLeft}${formatArc(topLeft, 1, -1)}z`;
  }

  fill() {
    this.#appendShape("path", { d: this.#pathData, fill: this.fillStyle });
  }

  fillRect(x, y, width, height) {
    this.#appendShape("rect", { x, y, width, height, fill: this.fillStyle });
  }

  stroke() {
    this.#appendShape("path", {
      d: this.#pathData,
      fill: "none",
      stroke: this.strokeStyle,
      "stroke-width": this.lineWidth,
      "stroke-dasharray": this.#lineDash.join() || null,
    });
  }

  fillText(text, x, y) {
    const element = this.#appendShape("text", { x, y, fill: this.fillStyle, style: `font:${this.font}` });
    element.textContent = text.toWellFormed().replace(INVALID_XML_CHARACTERS, "\ufffd");
  }

  toBlob() {
    return new Blob([new XMLSerializer().serializeToString(this.#root)], { type: "image/svg+xml" });
  }
}
