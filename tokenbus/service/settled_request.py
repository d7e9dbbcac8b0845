"""Carries the ingress's decisions about a background request to the jobs worker, whose options may differ."""

import msgspec
from msgspec.structs import asdict, replace

from tokenbus.apis.responses.interruption import decode_body_fields
from tokenbus.schemas.request import ResponsesCall
from tokenbus.schemas.stored.journals import SettledRequest
from tokenbus.schemas.stored.responses import StoredResponse


def make_settled_request(decoded_call: ResponsesCall, settled_call: ResponsesCall) -> SettledRequest:
    """Return what `settled_call` adds to `decoded_call`."""
    requested_sampling = asdict(decoded_call.params.sampling)
    servers = settled_call.agent_options.servers if settled_call.agent_options else []
    return SettledRequest(
        model=settled_call.params.model,
        default_sampling={
            name: value
            for name, value in asdict(settled_call.params.sampling).items()
            if value != requested_sampling[name]
        },
        mcp_server_names={server.label: server.configured_name for server in servers if server.configured_name},
    )


def recover_settled_request(pending_response: StoredResponse) -> SettledRequest:
    """Return the decisions for a job whose journal has no SettledRequest. Its body names the served model."""
    return SettledRequest(model=msgspec.json.decode(decode_body_fields(pending_response.body)["model"], type=str))


def apply_settled_request(call: ResponsesCall, settled_request: SettledRequest) -> ResponsesCall:
    sampling = call.params.sampling.apply_defaults(settled_request.default_sampling)
    call = replace(call, params=replace(call.params, model=settled_request.model, sampling=sampling))
    if call.agent_options is None:
        return call
    servers = [
        replace(server, configured_name=settled_request.mcp_server_names.get(server.label))
        for server in call.agent_options.servers
    ]
    return replace(call, agent_options=replace(call.agent_options, servers=servers))
