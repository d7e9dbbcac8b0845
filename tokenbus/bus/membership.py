"""Sends this process's heartbeats, and tracks the other members of the cluster from theirs."""

import asyncio
import contextlib
import socket

import msgspec
from nats.aio.msg import Msg

from tokenbus.bus import subjects
from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.bus.signal import Signal
from tokenbus.schemas.membership import Heartbeat, ModelInfo, ProcessRole

HEARTBEAT_INTERVAL_S = 0.5
# Counted in this process's timer ticks, not in elapsed time, so that a pause of this process evicts no member.
MAX_MISSED_HEARTBEATS = 4

# Waking up for a heartbeat costs as much as a small request, so all other roles track only the dispatchers.
_ROLES_TRACKING_ALL_MEMBERS = ("ingress", "jobs", "observer")

_decode_heartbeat = msgspec.msgpack.Decoder(Heartbeat).decode


class Membership:
    def __init__(self, connection: Connection) -> None:
        self.members: dict[str, Heartbeat] = {}
        self.members_changed = Signal[[]]()  # A member, or the models or engines that it offers, changed.
        self.member_lost = Signal[[str]]()  # The named member has left, or may have missed messages.
        self.member_timed_out = Signal[[str]]()  # The named member has crashed or hangs. Precedes its member_lost.
        self.heartbeat_received = Signal[[]]()  # Also emitted with members_changed.
        self.heartbeat_sending = Signal[[Heartbeat]]()  # Listeners fill in their fields of this process's heartbeat.
        self._connection = connection
        self._heartbeat = Heartbeat(name=connection.name, role=connection.role, epoch=0, host=socket.gethostname())
        self._missed_heartbeat_counts: dict[str, int] = {}  # By member name.
        self._heartbeat_due = asyncio.Event()
        self._is_joining = True
        self._tracks_all_roles = connection.role in _ROLES_TRACKING_ALL_MEMBERS

    async def open(self) -> None:
        roles = ("*",) if self._tracks_all_roles else ("dispatch", subjects.JOIN_TOKEN)
        for role in roles:
            await self._connection.nats.subscribe(subjects.make_heartbeat_subject(role), cb=self._on_heartbeat)
        self._connection.epoch_changed.connect(self._rejoin_cluster)
        self._connection.start_task(self._send_heartbeats())
        self._connection.schedule_periodic(HEARTBEAT_INTERVAL_S, self._on_timer)
        self._heartbeat_due.set()

    async def leave(self) -> None:
        self._heartbeat.is_leaving = True
        with contextlib.suppress(*BROKER_ERRORS):
            await self._send_heartbeat()

    def announce_models(self, models: list[ModelInfo], unavailable_reasons: list[str]) -> None:
        self._heartbeat.models = models
        self._heartbeat.unavailable_reasons = unavailable_reasons
        self._heartbeat_due.set()

    @property
    def is_draining(self) -> bool:
        return self._heartbeat.is_draining

    def start_draining(self) -> None:
        self._heartbeat.is_draining = True
        self._heartbeat_due.set()

    def count_members(self, role: ProcessRole) -> int:
        """Return the number of members that have `role`, excluding this process."""
        return sum(member.role == role for member in self.members.values())

    def request_heartbeat(self) -> None:
        """Send this process's next heartbeat now, without waiting for the timer."""
        self._heartbeat_due.set()

    def are_all_heartbeats_recent(self) -> bool:
        return all(missed_count <= 1 for missed_count in self._missed_heartbeat_counts.values())

    async def _send_heartbeats(self) -> None:
        while True:
            await self._heartbeat_due.wait()
            self._heartbeat_due.clear()
            await self._send_heartbeat()

    async def _send_heartbeat(self) -> None:
        self.heartbeat_sending.emit(self._heartbeat)
        self._heartbeat.epoch = self._connection.epoch
        subject = subjects.make_heartbeat_subject(subjects.JOIN_TOKEN if self._is_joining else self._heartbeat.role)
        self._is_joining = False
        await self._connection.publish(subject, msgspec.msgpack.encode(self._heartbeat))

    def _on_timer(self) -> None:
        self._heartbeat_due.set()
        for name in list(self._missed_heartbeat_counts):
            self._missed_heartbeat_counts[name] += 1
            if self._missed_heartbeat_counts[name] > MAX_MISSED_HEARTBEATS:
                self.member_timed_out.emit(name)
                self._remove_members([name])

    def _rejoin_cluster(self) -> None:
        self._remove_members(list(self.members))
        self._is_joining = True
        self._heartbeat_due.set()

    async def _on_heartbeat(self, message: Msg) -> None:
        heartbeat = _decode_heartbeat(message.data)
        previous = self.members.get(heartbeat.name)
        if message.subject.endswith(subjects.JOIN_TOKEN) and heartbeat.name != self._heartbeat.name:
            self._heartbeat_due.set()  # So that the new member need not wait a heartbeat interval.
        if previous and heartbeat.epoch < previous.epoch:
            return
        if not self._tracks_all_roles and heartbeat.role != "dispatch":
            return
        if previous and (heartbeat.is_leaving or heartbeat.epoch != previous.epoch):
            self._remove_members([heartbeat.name])
        if heartbeat.is_leaving or heartbeat.name == self._heartbeat.name:
            return
        self._missed_heartbeat_counts[heartbeat.name] = 0
        self.members[heartbeat.name] = heartbeat
        if (
            previous is None
            or previous.epoch != heartbeat.epoch
            or _get_routing_fields(previous) != _get_routing_fields(heartbeat)
        ):
            self._emit_members_changed()
        self.heartbeat_received.emit()

    def _remove_members(self, names: list[str]) -> None:
        for name in names:
            del self.members[name]
            del self._missed_heartbeat_counts[name]
        self._emit_members_changed()
        for name in names:
            self.member_lost.emit(name)

    def _emit_members_changed(self) -> None:
        self.members_changed.emit()
        self.heartbeat_received.emit()


def _get_routing_fields(heartbeat: Heartbeat) -> object:
    """Return the fields of `heartbeat` that routing depends on."""
    return heartbeat.models, heartbeat.unavailable_reasons, heartbeat.is_draining, heartbeat.engines.keys()
