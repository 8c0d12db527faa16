// The entry point, and routing between the views.

import * as admin from "./admin.js";
import { setApiKey } from "./api.js";
import { getById, withErrorHandling } from "./dom.js";
import * as forecast from "./forecast.js";
import { showList } from "./lists.js";
import * as source from "./source.js";
import * as training from "./training.js";

const REFRESH_MS = 3000;
const VIEWS = {
  forecast: () => dispatchEvent(new Event("resize")),
  datasets: () => showList("datasets"),
  jobs: () => showList("jobs"),
  models: () => showList("models"),
  admin: admin.showAdmin,
};
const getCurrentView = () => Object.keys(VIEWS).find((name) => location.hash === `#${name}`) ?? "forecast";

function showView() {
  for (const name of Object.keys(VIEWS)) {
    getById(`${name}-view`).hidden = name !== getCurrentView();
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === getCurrentView() ? "page" : null;
  }
  getById("key-form").hidden = true;
  return VIEWS[getCurrentView()]();
}

for (const component of [forecast, source, training, admin]) component.initialize();
getById("key-form").onsubmit = withErrorHandling(() => {
  setApiKey(getById("key").value.trim());
  getById("key").value = "";
  return showView();
});
addEventListener("hashchange", withErrorHandling(showView));
withErrorHandling(showView)();
setInterval(() => {
  const needsPolling = ["jobs", "admin"].includes(getCurrentView());
  if (needsPolling && !document.hidden && getById("error").hidden) withErrorHandling(VIEWS[getCurrentView()])();
}, REFRESH_MS);
