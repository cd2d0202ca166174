"""How each program is configured and started, and how its shell tool is called."""

import json

from server import bash, call

from .model import MODEL


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Codehamr:
    has_gate = True
    has_warm_up = True

    def __init__(self, name, command):
        self.name, self.command = name, command

    def configure(self, space, window):
        """Write the configuration and return the environment variables to add."""
        profile = f'llm: {space.model}\nurl: {space.server.url}\nkey: ""\ncontext_size: {window}'.splitlines()
        text = "active: local\nmodels:\n  local:\n" + "".join(f"    {line}\n" for line in profile)
        save(space.project / ".codehamr/config.yaml", text)
        save(space.project / ".codehamr/.gitignore", "*\n")
        return {"CODEHAMR_HOME": str(space.home / ".config/codehamr"), "CODEHAMR_NO_UPDATE_CHECK": "1"}

    def headless(self, task):
        return [*self.command, "--yolo", "-p", task]

    def resuming(self, task):
        return [*self.headless(task), "--resume"]

    def shell(self, command):
        return bash(command)


class Pi:
    name = "pi"
    has_gate = False
    has_warm_up = False

    def __init__(self, node, package):
        self.command = [str(node), str(package / "node_modules/.bin/pi"), "--model", f"local/{MODEL}"]

    def configure(self, space, window):
        model = {"id": MODEL, "contextWindow": window, "maxTokens": 8192}
        local = {"baseUrl": f"{space.server.url}/v1", "api": "openai-responses", "apiKey": "none", "models": [model]}
        save(space.home / ".pi/agent/models.json", json.dumps({"providers": {"local": local}}))
        if space.tuned:  # the defaults summarise on every step once a 32k window is half full
            compaction = {"reserveTokens": 8192, "keepRecentTokens": 4000}
            save(space.home / ".pi/agent/settings.json", json.dumps({"compaction": compaction}))
        return {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"}

    def headless(self, task):
        return [*self.command, "-p", task]

    def resuming(self, task):
        return [*self.command, "--continue", "-p", task]

    def shell(self, command):
        return bash(command)


class Codex:
    name = "Codex"
    has_gate = False
    has_warm_up = False
    switched_off = "apps plugins remote_plugin daemon_auto_start api_key_model_discovery model_catalog_lookup".split()

    def __init__(self, package):
        self.command = [str(next(package.glob("node_modules/@openai/codex-linux-*/vendor/*/bin/codex")))]

    def configure(self, space, window):
        settings = {
            "model": MODEL,
            "model_provider": "local",
            "model_context_window": window,
            "approval_policy": "never",
            "sandbox_mode": "danger-full-access",
            "web_search": "disabled",
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "feedback.enabled": False,
            **{f"features.{feature}": False for feature in self.switched_off},
            "model_providers.local.name": "local",
            "model_providers.local.base_url": f"{space.server.url}/v1",
            "model_providers.local.wire_api": "responses",
            f'projects."{space.project}".trust_level': "trusted",
        }
        save(space.home / ".codex/config.toml", "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        return {}

    def headless(self, task):
        return [*self.command, "exec", task]

    def resuming(self, task):
        return [*self.command, "exec", "resume", "--last", task]

    def shell(self, command):
        return call("exec_command", cmd=command)
