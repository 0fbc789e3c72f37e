"""Shell commands that repair one environment, through the installer that it has."""

from __future__ import annotations

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from attn.doctor.probing import Distribution, Inventory
from attn.doctor.report import GENERATIONS
from attn.doctor.rules import fa4_rules


@dataclass(frozen=True)
class Repairs:
    python: str
    inventory: Inventory
    cuda: str | None

    def uninstall(self, *names: str) -> list[str]:
        return self._pip("uninstall", *(() if self._uses_uv else ("--yes",)), *names)

    def reinstall(self, item: Distribution) -> list[str]:
        """The same files again, from where they came if that is still there."""
        if item.origin and _still_exists(item.origin):
            return self._fresh_install("--no-build-isolation", f"{item.name} @ {item.origin}")
        return self.replace(item)

    def replace(self, item: Distribution) -> list[str]:
        """A build that suits this torch, in place of one that does not."""
        pin = f"{item.name}=={item.version.partition('+')[0]}"
        if item.name in GENERATIONS["fa2"]:
            flags = "FLASH_ATTENTION_FORCE_BUILD=TRUE FLASH_ATTENTION_SKIP_CUDA_BUILD=FALSE"
            build = self._fresh_install("--no-build-isolation", "--no-binary=flash-attn", pin)
            tools = self._pip("install", "einops", "ninja", "packaging", "psutil", "setuptools", "wheel")
            return [*tools, f"{flags} {build[-1]}"]
        if item.name in GENERATIONS["fa3"]:
            index = f"--index-url=https://download.pytorch.org/whl/cu{(self.cuda or '13.0').replace('.', '')}"
            older = self.uninstall(item.name) if item.name != "flash-attn-3" else []
            return [*older, *self._fresh_install(index, "flash-attn-3==3.0.0")]
        return self._fresh_install(pin)

    def complete(self, item: Distribution) -> list[str]:
        """Whatever it requires and lacks."""
        return self._pip("install", f"{item.name}=={item.version}")

    def keep_only(self, kept: Distribution, owners: list[str]) -> list[str]:
        """Uninstalling any owner deletes the shared files, so all go and one comes back."""
        return [*self.uninstall(*owners), *self.reinstall(kept)]

    def tested_stack(self) -> list[str]:
        """FA4, the DSL and quack as attn tests them, leaving out any of them that is not in use."""
        installed, tested = self.inventory.versions, fa4_rules.TESTED
        # The DSL's libraries are packages of their own, and an upgrade in place leaves some behind.
        stale = [
            n for n, v in installed.items() if n.startswith(fa4_rules.DSL) and v != tested[fa4_rules.DSL]
        ]
        extras = {fa4_rules.DSL: "[cu13]"} if (self.cuda or "").startswith("13.") else {}
        names = [name for name in tested if name in installed or fa4_rules.FA4 in installed]
        pins = [f"{name}{extras.get(name, '')}=={tested[name]}" for name in names or [fa4_rules.DSL]]
        return [*(self.uninstall(*stale) if stale else ()), *self._pip("install", *pins)]

    def torch(self) -> list[str]:
        """The index's build of the same release, with the CUDA libraries that it needs."""
        item = self.inventory.distributions.get("torch")
        if item is None:
            return self._pip("install", "torch")
        return [*self.uninstall("torch"), *self._pip("install", f"torch=={item.version.partition('+')[0]}")]

    @property
    def _uses_uv(self) -> bool:
        return "pip" not in self.inventory.distributions and shutil.which("uv") is not None

    def _fresh_install(self, *arguments: str) -> list[str]:
        # Past the cache: uv links files out of it, so damage reaches it, and both keep unsuitable builds.
        fresh = ("--reinstall", "--no-cache") if self._uses_uv else ("--force-reinstall", "--no-cache-dir")
        return self._pip("install", *fresh, "--no-deps", *arguments)

    def _pip(self, verb: str, *arguments: str) -> list[str]:
        if self._uses_uv:
            return [shlex.join(["uv", "pip", verb, "--python", self.python, *arguments])]
        command = shlex.join([self.python, "-m", "pip", verb, *arguments])
        if "pip" in self.inventory.distributions:
            return [command]
        return [shlex.join([self.python, "-m", "ensurepip"]), command]


def _still_exists(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme != "file" or Path(unquote(parts.path)).exists()
