export const byId = (id) => document.getElementById(id);

/** A string among the children becomes text, never markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
