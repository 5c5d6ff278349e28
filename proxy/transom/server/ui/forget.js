// The button that forgets a conversation, and the question that it asks first.

import { ask } from "./server.js";
import { byId, count, write } from "./text.js";

const dialog = byId("forget-dialog");

// `shown` gives the open conversation, and `done` is called once it is gone.
export function offerForgetting(shown, done) {
  let id = "";
  byId("forget").addEventListener("click", () => {
    const { requests, side_conversations: sides } = shown();
    id = shown().id;
    const beside = sides ? `, and ${count(sides, "side conversation")}` : "";
    write(byId("forget-what"), `This deletes all that Transom holds of ${id.slice(0, 8)}: ${count(requests, "request")}${beside}.`);
    write(byId("forget-failure"), "");
    dialog.showModal();
  });
  byId("forget-no").addEventListener("click", () => dialog.close());
  byId("forget-yes").addEventListener("click", async ({ target }) => {
    target.disabled = true;
    try {
      await ask(`conversations/${id}`, "DELETE");
      dialog.close();
      done();
    } catch (error) {
      write(byId("forget-failure"), error.message);
    }
    target.disabled = false;
  });
}
