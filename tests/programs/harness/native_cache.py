"""Native results from earlier runs. Another GPU, driver or program text makes one stale."""

import hashlib
import json
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMON = ["child.py", "cases/digest.py", "cases/torch_support.py", "harness/launcher.py"]


class NativeCache:
    def __init__(self, path, gpu_model):
        self.path = path
        self.gpu_model = gpu_model
        self.lock = threading.Lock()
        self.entries = json.loads(path.read_text()) if path and path.exists() else {}

    def stamp(self, module):
        sources = [module.replace(".", "/") + ".py", *COMMON]
        text = self.gpu_model + "".join((ROOT / source).read_text() for source in sources)
        return hashlib.sha256(text.encode()).hexdigest()

    def get(self, name, module):
        entry = self.entries.get(name)
        return entry["value"] if entry and entry["stamp"] == self.stamp(module) else None

    def put(self, name, module, value):
        if self.path is None:
            return
        with self.lock:
            self.entries[name] = {"stamp": self.stamp(module), "value": value}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_name(self.path.name + ".new")
            draft.write_text(json.dumps(self.entries))
            draft.replace(self.path)
