"""A fake Azure ML workspace: Resource Manager, run history and the logs' blobs."""

import re
import uuid

from support.azureml_rules import Refused, check_job, require
from support.azureml_runs import Run

SUBSCRIPTION = "00000000-0000-0000-0000-000000000007"
PROVIDER = "providers/Microsoft.MachineLearningServices"
WORKSPACE = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/lab/{PROVIDER}/workspaces/desk"
REGION = f"/subscriptions/{SUBSCRIPTION}/{PROVIDER}/locations/westeurope"
SIGNATURE = "sv=2021-08-06&sig=signature-of-a-log"
PAGE = 2

SIZES = {
    "Standard_F2s_v2": ("standardFSv2Family", 2, 4, 0),
    "Standard_D4s_v3": ("standardDSv3Family", 4, 16, 0),
    "Standard_NC4as_T4_v3": ("Standard NCASv3_T4 Family", 4, 28, 1),
    "Standard_NC8as_T4_v3": ("Standard NCASv3_T4 Family", 8, 56, 1),
    "Standard_NC24ads_A100_v4": ("StandardNCADSA100v4Family", 24, 220, 1),
}
QUOTAS = [
    ("TotalDedicatedCores", "totalDedicatedCores", 100),
    ("TotalLowPriorityCores", "totalLowPriorityCores", 24),
    ("standardNCADSA100v4Family", "vmFamily/lowPriorityCores", -1),
    ("standardNCADSA100v4Family", "vmFamily/dedicatedCores", 0),
]
CLUSTER = {
    "id": f"{WORKSPACE}/computes/cpu-cluster",
    "name": "cpu-cluster",
    "properties": {
        "computeType": "AmlCompute",
        "properties": {
            "vmSize": "STANDARD_D4S_V3",
            "vmPriority": "Dedicated",
            "scaleSettings": {"minNodeCount": 0, "maxNodeCount": 2},
        },
    },
}
ENDED = ("Completed", "Failed", "Canceled")


class Service:
    def __init__(self, url, folder):
        self.url, self._folder = url, folder
        self.runs, self.environments = {}, {}
        self.images = {}
        """For each image that can be pulled, the folder that it has at /app."""
        self.role = {"actions": ["Microsoft.MachineLearningServices/workspaces/*"]}
        self.may_read_subscription = True
        self.holds_jobs = False
        self.unindexed = set()
        self.routes = [
            ("GET", WORKSPACE, self._workspace),
            ("GET", f"{WORKSPACE}/providers/Microsoft.Authorization/permissions", self._roles),
            ("GET", f"{WORKSPACE}/computes", lambda call: self._page(call, [CLUSTER])),
            ("GET", CLUSTER["id"], lambda call: CLUSTER),
            ("GET", f"{WORKSPACE}/environments/[\\w-]+/versions/\\w+", self._environment),
            ("PUT", f"{WORKSPACE}/environments/[\\w-]+/versions/\\w+", self._add_environment),
            ("GET", f"{WORKSPACE}/jobs", self._jobs),
            ("GET", f"{WORKSPACE}/jobs/([^/]+)", self._job),
            ("PUT", f"{WORKSPACE}/jobs/([^/]+)", self._add_job),
            ("POST", f"{WORKSPACE}/jobs/([^/]+)/cancel", self._cancel),
            ("GET", f"{REGION}/(vmSizes|usages)", self._regional),
            ("GET", "/discovery", lambda call: {"api": self.url}),
            ("GET", f"/history/v1.0{WORKSPACE}/runs/([^/]+)/details", self._details),
            ("GET|HEAD", "/blobs/([^/]+)/(.+)", self._blob),
        ]

    def answer(self, call):
        if call.path.startswith("/subscriptions"):
            require("api-version" in call.query, "The api-version parameter is required.")
        for methods, pattern, handle in self.routes:
            if call.method in methods and (match := re.fullmatch(pattern, call.path)):
                return handle(call, *match.groups())
        raise Refused(404, "ResourceNotFound", f"The resource {call.path} was not found.")

    def close(self):
        for run in self.runs.values():
            run.close()

    def _page(self, call, items):
        """Return one page of `items`. The first is empty, as Resource Manager's may be."""
        start = int(call.query.get("$skipToken", -PAGE))
        page = {"value": items[start : start + PAGE]} if start >= 0 else {"value": []}
        if start + PAGE < len(items):
            page["nextLink"] = self.url + call.link(**{"$skipToken": start + PAGE})
        return page

    def _workspace(self, call):
        properties = {"discoveryUrl": f"{self.url}/discovery", "workspaceId": str(uuid.uuid4())}
        return {"id": WORKSPACE, "name": "desk", "location": "westeurope", "properties": properties}

    def _roles(self, call):
        return self._page(call, [self.role])

    def _regional(self, call, kind):
        if not self.may_read_subscription:
            raise Refused(403, "AuthorizationFailed", "The client does not have authorization.")
        if kind == "vmSizes":
            keys = ("name", "family", "vCPUs", "memoryGB", "gpus")
            sizes = (zip(keys, (name, *size), strict=True) for name, size in SIZES.items())
            return {"value": list(map(dict, sizes))}
        kinds = "Microsoft.MachineLearningServices/{}/usages"
        usages = [{"name": {"value": n}, "type": kinds.format(k), "limit": m} for n, k, m in QUOTAS]
        return self._page(call, usages)

    def _environment(self, call):
        if call.path not in self.environments:
            raise Refused(404, "UserError", "The environment version was not found.")
        return {"id": call.path, "properties": self.environments[call.path]}

    def _add_environment(self, call):
        require(call.body["properties"].get("image"), "An image or a build context is required.")
        self.environments[call.path] = call.body["properties"]
        return self._environment(call)

    def _run(self, name):
        if name not in self.runs:
            raise Refused(404, "UserError", f"Job {name} not found.")
        return self.runs[name]

    def _job(self, call, name):
        run = self._run(name)
        return {
            "id": f"{WORKSPACE}/jobs/{name}",
            "name": name,
            "properties": {**run.job, "status": run.status},
            "systemData": {"createdAt": run.times["createdUtc"]},
        }

    def _jobs(self, call):
        tag = call.query.get("tag")
        names = [name for name, run in self.runs.items() if not tag or tag in run.job["tags"]]
        newest_first = [name for name in reversed(names) if name not in self.unindexed]
        return self._page(call, [self._job(call, name) for name in newest_first])

    def _add_job(self, call, name):
        job = _without_nulls(call.body["properties"])
        require(name not in self.runs, "A job with this name already exists.")
        check_job(name, job, self.environments, [CLUSTER["id"]], SIZES)
        app = self.images.get(self.environments[job["environmentId"]]["image"])
        self.runs[name] = Run(name, job, app, self._folder / name)
        if not self.holds_jobs:
            self.runs[name].start()
        return self._job(call, name)

    def _cancel(self, call, name):
        run = self._run(name)
        require(run.status not in ENDED, "The job is in a terminal state.")
        run.stop("Canceled")

    def _details(self, call, name):
        run = self._run(name)
        files = {file: f"{self.url}/blobs/{name}/{file}?{SIGNATURE}" for file in run.log_files()}
        error = run.error and {"error": {"code": "UserError", "message": run.error}}
        return {"runId": name, "status": run.status, "error": error, "logFiles": files, **run.times}

    def _blob(self, call, name, file):
        if call.query.get("sig") not in SIGNATURE.split("=") or "Authorization" in call.headers:
            raise Refused(403, "AuthenticationFailed", "The signature is not valid.")
        data = (self._run(name).folder / file).read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", call.headers.get("Range", "")):
            if int(span[1]) >= len(data):
                raise Refused(416, "InvalidRange", "The range is invalid for the blob's size.")
            return data[int(span[1]) : int(span[2]) + 1]
        return data


def _without_nulls(value):
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
