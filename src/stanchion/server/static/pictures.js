// The pictures that wait to go with the next message.
import { byId, element } from "./dom.js";

const tray = byId("attached");

export const attached = () => [...tray.querySelectorAll("img")].map(({ src, alt }) => ({ src, alt }));

export function setAttached(pictures) {
  tray.replaceChildren(...pictures.map(thumbnail));
}

function thumbnail(picture) {
  const button = element("button", { type: "button" }, element("img", picture), "Remove");
  button.onclick = () => {
    button.remove();
    byId("message").focus();
  };
  return button;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  const problem = byId("problem");
  problem.textContent = byId("attach").hidden ? "This model takes no pictures." : "";
  if (problem.textContent) return;
  for (const file of files) {
    try {
      const picture = { src: await dataUrl(file), alt: file.name };
      await element("img", picture).decode();
      tray.append(thumbnail(picture));
    } catch {
      problem.textContent = `${file.name} cannot be read as a picture.`;
    }
  }
}

function attachFrom(transfer, event) {
  if (!transfer.files.length) return;
  event.preventDefault();
  attach([...transfer.files]);
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = ""; // so that the same file can be chosen again
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => attachFrom(event.dataTransfer, event);
byId("message").onpaste = (event) => {
  // Office programs copy text together with a picture of it.
  if (!event.clipboardData.getData("text/plain")) attachFrom(event.clipboardData, event);
};
