"""Loads a model and serves it until cancelled."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tokenbus.engine.checkpoint import resolve_model_directory
from tokenbus.engine.config import EncoderConfig, read_config
from tokenbus.engine.decoder import DecoderModel
from tokenbus.engine.embedding_service import EmbeddingService
from tokenbus.engine.encoder import EncoderModel
from tokenbus.engine.generation_service import GenerationService
from tokenbus.engine.graph_builder import Precision
from tokenbus.engine.model_files import ModelError
from tokenbus.engine.service import EngineService
from tokenbus.protos.vllm_service import SERVICE

log = logging.getLogger(__name__)


async def serve(model: str, host: str, port: int, precision: Precision) -> None:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    # With SO_REUSEPORT, gRPC's default, a second server on the same port would silently receive half of the calls.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise SystemExit(f"Cannot listen on {address}: the port is taken, or the host is not this machine.") from None
    try:
        model_directory = await _resolve_in_daemon_thread(model)
        # Not a daemon thread: onnxruntime aborts a process that exits while a session is being created.
        service = await asyncio.to_thread(load_service, model, model_directory, precision)
        server.add_generic_rpc_handlers([service.create_rpc_handler()])
        health_service = health.aio.HealthServicer()
        await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        await server.start()
        log.info("Serving %s in %s on grpc://%s", model, precision, address)
        # Not wait_for_termination: cancelling it also cancels the future that stop() awaits.
        await asyncio.Event().wait()
    except ModelError as error:
        raise SystemExit(f"Cannot serve {model}: {error}") from None
    finally:
        await server.stop(grace=None)


def load_service(name: str, model_directory: Path, precision: Precision) -> EngineService:
    config = read_config(model_directory)
    if isinstance(config, EncoderConfig):
        return EmbeddingService(name, model_directory, EncoderModel(model_directory, config, precision))
    return GenerationService(name, model_directory, DecoderModel(model_directory, config, precision))


async def _resolve_in_daemon_thread(model: str) -> Path:
    """Return the directory of `model`. An executor's thread would delay process exit until a download ends."""
    result: Future[Path] = Future()
    result.set_running_or_notify_cancel()

    def resolve_directory() -> None:
        try:
            result.set_result(resolve_model_directory(model))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=resolve_directory, name="download", daemon=True).start()
    return await asyncio.wrap_future(result)
