"""Cloud Build, with the buckets that it reads and the registry that it pushes to.

A build unpacks its context and follows the Dockerfile's COPY, LABEL and WORKDIR. It runs nothing,
so an "image" is a folder, and its Python is that of the tests.
"""

import base64
import io
import json
import re
import shutil
import tarfile
import uuid

from support.google_cloud.wire import PROJECT, ApiError, now, page, require

_METADATA = "type.googleapis.com/google.devtools.cloudbuild.v1.BuildOperationMetadata"
_LIVE = ("PENDING", "QUEUED", "WORKING")


class Builds:
    def __init__(self, google, folder):
        self._google, self._folder = google, folder
        self.buckets, self.foreign_buckets = {}, set()
        self.builds, self.labels = {}, {}
        self.course = ["QUEUED", "WORKING", "SUCCESS"]
        """The status of a build at each look. It stays at the last."""
        self.failure, self.output = {}, []
        self._looks = {}
        builds = f"/v1/projects/{PROJECT}/builds"
        self.routes = {
            "GET /storage/v1/b": self.list_buckets,
            "POST /storage/v1/b": self.create_bucket,
            "GET /storage/v1/b/([^/]+)": self.get_bucket,
            "POST /upload/storage/v1/b/([^/]+)/o": self.upload,
            "DELETE /storage/v1/b/([^/]+)/o/(.+)": self.delete_object,
            f"POST {builds}": self.create_build,
            f"GET {builds}": self.list_builds,
            rf"GET {builds}/([\w-]+)": self.get_build,
            rf"POST {builds}/([\w-]+):cancel": self.cancel_build,
            "POST /v2/(.+)/blobs/uploads/": self.begin_push,
            "GET /v2/(.+)/manifests/(.+)": self.get_manifest,
            "GET /v2/(.+)/blobs/sha256:(.+)": self.get_config,
        }

    def list_buckets(self, call):
        ours = [{"name": name} for name in self.buckets if name.startswith(call.query["prefix"])]
        return page("items", ours, call.query.get("pageToken"))

    def create_bucket(self, call):
        if (name := call.body["name"]) in (*self.buckets, *self.foreign_buckets):
            raise ApiError(409, "The requested bucket name is not available.")
        self.buckets[name] = {}
        return call.body

    def get_bucket(self, call, name):
        if name not in self.buckets:
            raise ApiError(404, "The specified bucket does not exist.")
        return {"name": name}

    def upload(self, call, bucket):
        self.get_bucket(call, bucket)
        require(call.query["uploadType"] == "multipart", "The fake takes small objects only.")
        boundary = re.search('boundary="(.+)"', call.headers["Content-Type"])[1]
        parts = call.body.split(f"--{boundary}".encode())[1:3]
        about, data = (part.partition(b"\r\n\r\n")[2][:-2] for part in parts)
        self.buckets[bucket][json.loads(about)["name"]] = data
        return json.loads(about)

    def delete_object(self, call, bucket, name):
        del self.buckets[bucket][name]
        return {}

    def create_build(self, call):
        self._google.permit("cloudbuild.builds.create")
        source = (build := call.body)["source"]["storageSource"]
        require(source["object"] in self.buckets.get(source["bucket"], ()), "No such source.")
        require(all(re.fullmatch(r"\w[\w.-]{0,127}", tag) for tag in build["tags"]), "Bad tag.")
        require(float(build["timeout"].removesuffix("s")) <= 86400, "The timeout is too long.")
        require("$" not in json.dumps(build["steps"]), "Invalid substitution.")
        number = str(uuid.uuid4())
        build |= {"id": number, "createTime": now(), "status": "QUEUED"}
        self.builds[number] = build | {"logUrl": f"https://logs.invalid/{number}"}
        self._looks[number] = iter(self.course)
        metadata = {"@type": _METADATA, "build": self.builds[number]}
        return {"name": f"operations/build/{PROJECT}/{number}", "metadata": metadata}

    def list_builds(self, call):
        builds = list(self.builds.values())
        if wanted := call.query.get("filter"):
            require(match := re.fullmatch('tags="(.+)"', wanted), "Invalid filter.")
            builds = [build for build in builds if match[1] in build["tags"]]
        return page("builds", builds, call.query.get("pageToken"))

    def get_build(self, call, number):
        build = self.builds[number]
        if status := next(self._looks[number], None):
            build["status"] = status
            if status == "SUCCESS":
                self._build(build)
            elif status not in _LIVE:
                build["failureInfo"] = self.failure
                for line in self.output:
                    self._google.log("build", "build_id", number, textPayload=line)
        return build

    def cancel_build(self, call, number):
        require(self.builds[number]["status"] in _LIVE, "The build has ended.")
        self.builds[number]["status"] = "CANCELLED"
        return self.builds[number]

    def begin_push(self, call, path):
        raise ApiError(404, "NAME_UNKNOWN") if "absent" in path else ApiError(403, "DENIED")

    def get_manifest(self, call, path, tag):
        if (image := f"{call.headers['Host']}/{path}:{tag}") not in self.labels:
            raise ApiError(404, "MANIFEST_UNKNOWN")
        return {"config": {"digest": f"sha256:{base64.b16encode(image.encode()).decode()}"}}

    def get_config(self, call, path, digest):
        return {"config": {"Labels": self.labels[base64.b16decode(digest).decode()]}}

    def _build(self, build):
        source, [image] = build["source"]["storageSource"], build["images"]
        context, root = self._folder / f"{build['id']}-context", self._folder / build["id"]
        archive = io.BytesIO(self.buckets[source["bucket"]][source["object"]])
        with tarfile.open(fileobj=archive, mode="r:gz") as tar:
            tar.extractall(context, filter="tar")
        *_, (verb, *flags, where) = (step["args"] for step in build["steps"])
        require((verb, where) == ("build", ".") and f"--tag={image}" in flags, "It is not built.")
        for line in (context / "Dockerfile").read_text().splitlines():
            match line.split():
                case ["COPY", origin, target]:
                    shutil.copytree(context / origin, root / target[1:], dirs_exist_ok=True)
                case ["WORKDIR", folder]:
                    self._google.images[image] = root / folder[1:]
                case ["LABEL", label]:
                    self.labels[image] = dict([label.split("=")])
