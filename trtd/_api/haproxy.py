"""The text of HAProxy's configuration for a deployment. It has run under HAProxy 2.6."""

import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from trtd._planning.names import short_hash
from trtd._sizes import MIB
from trtd._spec.addresses import ALL_ADDRESSES, listen_address
from trtd._spec.schema import MAX_SLOTS, Ports, Spec
from trtd._words import one_line

Protocol = Literal["http", "grpc"]

_HEADER_BYTES = 64 << 10
_RETRIES = 3
_LEAST_PAUSE_MS, _MOST_PAUSE_MS = 500, 1900  # the latter is just within `timeout connect`
_TURNAROUND_MS = 1000  # that HAProxy adds to a pause before it tries again
_LEAST_DOWN_INTERVAL_MS = 500
_CHECKS_PER_SECOND = 1000  # of the places at which nothing serves
_PLACES_FOR_ALL_SLOTS = 1024


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    """What the operator chooses. Each address is ADDRESS:PORT, and has been checked."""

    http: str
    grpc: str | None = None
    metrics: str | None = None
    hold: float = 0.0  # seconds for which a request waits while no replica serves
    retry_mib: int = 1  # the largest body that can be sent again
    user: str | None = None


@dataclass(frozen=True)
class _Place:
    """One slot of one host, in one block of ports."""

    host: str
    address: str  # of its server
    ports: Ports

    @property
    def check(self) -> str:
        """The name of the backend that checks it."""
        return f"ready-{self.ports.health}-{self.ports.slot}"

    def server(self, port: int) -> str:
        return (
            f"server {self.host}:{port} ipv4@{self.address}:{port} track {self.check}/{self.host}"
        )


def configuration(spec: Spec, settings: ProxySettings) -> str:
    places = _places(spec)
    own = f"abns@trtd-{short_hash(settings.http)}"  # no two running proxies have one address
    sections = [_opening(spec, settings, places), _pause(own, places)]
    sections += _service("http", settings.http, places, own, settings.hold)
    if settings.grpc:
        sections += _service("grpc", settings.grpc, places, own, settings.hold)
    if settings.metrics:
        sections.append(_metrics(spec, settings.metrics, places))
    return "\n".join([*sections, *_checks(places)])


def _places(spec: Spec) -> list[_Place]:
    """Return where a replica can appear. All slots are listed while that is cheap.

    The configuration then holds for any number of replicas.
    """
    is_cheap = len(spec.hosts) * len(spec.port_blocks) * MAX_SLOTS <= _PLACES_FOR_ALL_SLOTS
    slots = range(MAX_SLOTS if spec.replicas and is_cheap else spec.slots)
    every = [block.of_slot(slot) for block in spec.port_blocks for slot in slots]
    addresses = ((host, listen_address(spec, host)) for host in spec.hosts)
    named = [(host, host if address == ALL_ADDRESSES else address) for host, address in addresses]
    return [_Place(host, address, ports) for ports in every for host, address in named]


def _text(template: str, *lines: str) -> str:
    """Return a section: the template without its margin, and then these lines."""
    return textwrap.dedent(template).lstrip("\n") + "".join(f"    {line}\n" for line in lines)


def _opening(spec: Spec, settings: ProxySettings, places: Sequence[_Place]) -> str:
    # The list of targets is one answer, which must fit.
    listed = len(_targets(spec, places)) if settings.metrics else 0
    user = [f"user {settings.user}", f"group {settings.user}"] if settings.user else []
    start = f"""
        # HAProxy for the deployment {one_line(spec.name)}, as `trtctl proxy-config` writes it.
        # Write it anew when the spec's hosts or ports change. A replica that moves needs nothing.
        # Under SELinux, let HAProxy use these ports: setsebool -P haproxy_connect_any on

        global
            log stdout format raw daemon
            maxconn 10000
            no strict-limits
            max-spread-checks 100ms
            # Each request in flight takes this much, and one that fits can be sent again.
            tune.bufsize {max(settings.retry_mib * MIB, listed) + _HEADER_BYTES}
        """
    defaults = f"""
        defaults
            mode http
            log global
            balance leastconn
            option abortonclose

            # These are long, since an answer that is not streamed sends nothing until its end.
            timeout client 1h
            timeout server 1h
            timeout http-request 30s
            timeout http-keep-alive 1m
            timeout connect 2s

            # TCP finds a host without power in about 10 s, by these and by each server's `tcp-ut`.
            # HAProxy 2.6 ignores that on a `default-server` line, and for a name without `ipv4@`.
            option srvtcpka
            srvtcpka-idle 4s
            srvtcpka-intvl 2s
            srvtcpka-cnt 3

            # A request is tried again only while its client has no byte of an answer. A server that
            # has lost a rank may answer 500 in the moment before trtd ends it.
            retries {_RETRIES}
            option redispatch 1
            retry-on conn-failure empty-response junk-response 500 502 503

            # A name that does not resolve leaves its server down until a reload.
            default-server init-addr last,libc,none
        """
    return f"{_text(start, *user)}\n{_text(defaults)}"


def _pause_ms(places: Sequence[_Place]) -> int:
    """Return how long a pause lasts. The first checks of many places need longer."""
    return min(max(_LEAST_PAUSE_MS, len(places) // 2), _MOST_PAUSE_MS)


def _pause(own: str, places: Sequence[_Place]) -> str:
    return _text(f"""
        # HAProxy has no rule that waits for a server. So a request is sent here, where the
        # handshake fails after a pause, and is then tried again.
        frontend pause
            mode tcp
            no log
            bind {own}-pause
            tcp-request inspect-delay {_pause_ms(places)}ms
            tcp-request content reject if WAIT_END

        # A new HAProxy takes every server to be up. This one is up until the first checks are in.
        backend starting
            no log
            server pause {own}-pause ssl verify none check inter 1d
        """)


def _service(
    protocol: Protocol, bind: str, places: Sequence[_Place], own: str, hold: float
) -> Iterator[str]:
    h2 = " proto h2" if protocol == "grpc" else ""
    servers = [f"{each.server(getattr(each.ports, protocol))}{h2} tcp-ut 10s" for each in places]
    pause = f"server pause {own}-pause ssl verify none backup"
    if protocol == "http":
        arrival = ["option http-buffer-request"]
        leaving = [
            "# A stopping Triton waits for every open connection, so each request gets its own.",
            "option http-server-close",
            "http-reuse never",
        ]
    else:
        arrival = [
            "# A call can be tried again once all of it is here, but a stream may stay open.",
            "tcp-request inspect-delay 20ms",
            "tcp-request content accept if WAIT_END",
            "http-request wait-for-body time 30s if { path_end /ModelInfer }",
        ]
        leaving = [
            "# A stopping Triton waits for every open connection, so each call gets its own.",
            "http-reuse never",
            "default-server max-reuse 0",
        ]
    yield _text(
        f"frontend {protocol}\n",
        f"bind {bind}{h2}",
        "option httplog",
        "option idle-close-on-response",
        *arrival,
        f"default_backend {protocol}",
    )
    yield _text(
        f"backend {protocol}\n",
        *leaving,
        "use-server pause if { srv_is_up(starting/pause) }",
        *servers,
        *([f"server hold {own}-{protocol}{h2} backup"] if hold else []),
        pause,
    )
    if hold:
        held = f"""
            # While no replica serves, a request waits here for {hold:g} s, and then gets 504.
            listen {protocol}-hold
                no log
                bind {own}-{protocol}{h2}
                retries {math.ceil(1000 * hold / (_pause_ms(places) + _TURNAROUND_MS))}
                retry-on conn-failure
                http-after-response set-status 504 if {{ status 503 }}
            """
        yield _text(held, *leaving, *servers, pause)


def _metrics_port(spec: Spec, place: _Place) -> int:
    return place.ports.metrics if spec.server == "triton" else place.ports.http


def _targets(spec: Spec, places: Sequence[_Place]) -> str:
    """Return every place as Prometheus's discovery over HTTP lists it."""
    targets = [f"{each.host}:{_metrics_port(spec, each)}" for each in places]
    labels = {"__metrics_path__": _metrics_path(spec)}
    return json.dumps([{"targets": targets, "labels": labels}], separators=(",", ":"))


def _metrics_path(spec: Spec) -> str:
    # trtllm-serve's /metrics is JSON, and a read of it stalls the streams.
    return "/prometheus/metrics" if spec.server == "trtllm-serve" else "/metrics"


def _metrics(spec: Spec, bind: str, places: Sequence[_Place]) -> str:
    start = f"""
        # Each replica's own metrics. Prometheus reads /targets, and scrapes each with this as its
        # proxy. Where no replica serves, the answer is empty.
        listen metrics
            bind {bind}
            no log
            retries 0
            option http-server-close
            http-reuse never
            timeout server 30s
            http-request return content-type application/json string '{_targets(spec, places)}' if {{ path /targets }}
            http-request deny deny_status 404 unless METH_GET {{ path {_metrics_path(spec)} }}
            http-error status 503 content-type "text/plain; version=0.0.4" string "\\n"
            http-after-response set-status 200 if {{ status 503 }}
            use-server %[req.hdr(host)] if TRUE
        """  # noqa: E501 - HAProxy continues no line
    return _text(start, *(f"{each.server(_metrics_port(spec, each))} weight 0" for each in places))


def _checks(places: Sequence[_Place]) -> Iterator[str]:
    down_ms = max(_LEAST_DOWN_INTERVAL_MS, 1000 * len(places) // _CHECKS_PER_SECOND)
    groups: dict[str, list[_Place]] = {}
    for place in places:
        groups.setdefault(place.check, []).append(place)
    yield _text("""
        # trtd says where a replica serves. A server's own routes say so even when a rank is dead.
        # Do not add `on-marked-down shutdown-sessions`: a replica that stops finishes its requests.
        # These checks notice a stop within a second, and the spec's `drain_delay` must be longer.
        """)
    for name, group in groups.items():
        ports = group[0].ports
        yield _text(
            f"backend {name}\n",
            f"option httpchk GET /ready{f'/{ports.slot}' if ports.slot else ''}",
            "timeout check 2s",
            f"default-server check inter 250ms fastinter 100ms downinter {down_ms}ms fall 2 rise 1",
            *(f"server {each.host} ipv4@{each.host}:{ports.health}" for each in group),
        )
