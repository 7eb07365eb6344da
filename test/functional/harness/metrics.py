"""A target with --metrics, and its pages."""

import http.client
import re
import subprocess

from .ports import free_port

SAMPLE = re.compile(r"(\w+)(?:\{(.*)\})? (\S+)")
LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def unescape(value):
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], value)


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = {}
        for line in text.split("\n")[:-1]:
            if not line.startswith("#"):
                name, labels, value = SAMPLE.fullmatch(line).groups("")
                key = frozenset((label, unescape(raw)) for label, raw in LABEL.findall(labels))
                series = self.samples.setdefault(name.removeprefix("keelway_"), {})
                assert key not in series, f"this series is there twice: {line}"
                series[key] = float(value)

    def __call__(self, name, **labels):
        """The value of a series, or None. The name is without `keelway_`."""
        return self.samples.get(name, {}).get(frozenset(labels.items()))

    def values_of(self, label, name):
        return {dict(key)[label] for key in self.samples.get(name, {})}

    def check_with_promtool(self):
        command = ["promtool", "check", "metrics"]
        result = subprocess.run(command, input=self.text.encode(), capture_output=True, check=False)
        assert result.returncode == 0, result.stderr


class Endpoint:
    def __init__(self, host="127.0.0.1", port=None):
        self.host = host
        self.port = port or free_port()
        self.option = (
            "--metrics",
            f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}",
        )

    def request(self, method="GET", path="/metrics"):
        connection = http.client.HTTPConnection(self.host, self.port, timeout=60)
        try:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def scrape(self):
        status, body = self.request()
        assert status == http.HTTPStatus.OK
        return Page(body.decode())
