import random

import pytest
from msgspec.structs import replace

from tokenbus.coordinator.router import WorkerRouter, compute_affinity_hash
from tokenbus.schemas.encoder_options import ChatOptions
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.ids import generate_response_id
from tokenbus.schemas.membership import EngineLoad, Heartbeat, ModelInfo
from tokenbus.schemas.request import ChatInput, InferenceRequest, RequestParams
from tokenbus.schemas.stored.items import Message

MODEL = ModelInfo(id="1", name="acme/model", context_length=100, eos_ids=(), default_sampling={}, tokenizer_digest="t")


def make_members(*names):
    """Return a heartbeat for each of `names`, keyed by name. Each name has the form "ROLE-SUFFIX"."""
    return {name: Heartbeat(name=name, role=name.partition("-")[0], epoch=0, models=[MODEL]) for name in names}


def make_pipeline_members(*extra_names):
    return make_members("preprocess-1", "dispatch-1", "postprocess-1", *extra_names)


def create_router(members, aliases=None):
    router = WorkerRouter(members, aliases or {})
    router.refresh_routes()
    return router


def make_request(items, request_id="chatcmpl-1", store=False):
    params = RequestParams(
        id=request_id, tenant="t", created=0, model="model", encoder_options=ChatOptions(False), store=store
    )
    return InferenceRequest(params, ChatInput(items))


@pytest.mark.parametrize("name", ["acme/model", "model", "", "fast", "claude-opus"])
def test_full_name_short_name_and_aliases_resolve_to_the_served_name(name):
    router = create_router(make_pipeline_members(), {"fast": "model", "claude-*": "acme/*"})
    assert router.resolve_model_name(name) == "acme/model"
    assert router.get_ready_names() == {"acme/model": "acme/model", "fast": "acme/model"}


def test_unknown_model_is_a_404_that_lists_the_served_models():
    with pytest.raises(ApiError, match="Served: acme/model") as error:
        create_router(make_pipeline_members()).resolve_model_name("other")
    assert error.value.info.code == "model_not_found"


def test_model_whose_engine_is_down_is_a_503_with_the_reason():
    members = make_pipeline_members()
    router = create_router(members)
    members["dispatch-1"].models = []
    members["dispatch-1"].unavailable_reasons = ["The engine is down."]
    router.refresh_routes()
    assert not router.is_ready("model")
    with pytest.raises(ApiError, match="The engine is down") as error:
        router.get_ready_workers(router.resolve_model_name("model"), routing_hash=0)
    assert error.value.info.status == 503


def test_model_whose_backend_was_removed_is_reported_as_having_no_engine():
    members = make_pipeline_members()
    router = create_router(members)
    members["dispatch-1"].models = []
    router.refresh_routes()
    with pytest.raises(ApiError, match=r"'acme/model' has no engine\. No backend serves it"):
        router.get_ready_workers("acme/model", routing_hash=0)


def test_resume_selects_only_engines_with_the_same_tokenizer():
    members = make_pipeline_members()
    for member in members.values():
        member.models.append(replace(MODEL, id="2", tokenizer_digest="other"))
    router = create_router(members)
    for routing_hash in range(2):
        assert router.get_ready_workers("acme/model", routing_hash, tokenizer_digest="t").model == MODEL
    with pytest.raises(ApiError, match="another tokenizer"):
        router.get_ready_workers("acme/model", 0, tokenizer_digest="removed")


def test_choices_share_a_preprocessor_and_spread_over_dispatchers():
    workers = create_router(make_pipeline_members("preprocess-2", "dispatch-2")).get_ready_workers("acme/model", 0)
    preprocessors, dispatchers, _ = zip(*(workers.select_workers(7, index) for index in range(32)), strict=True)
    assert (len(set(preprocessors)), len(set(dispatchers))) == (1, 2)


def test_draining_worker_gets_no_requests():
    members = make_pipeline_members()
    members["postprocess-1"].is_draining = True
    router = create_router(members)
    assert (router.is_ready("model"), router.get_unavailable_reason()) == (False, "No postprocess worker is live.")


def test_engine_url_selects_only_dispatchers_connected_to_it():
    members = make_pipeline_members("dispatch-2")
    members["dispatch-2"].engines = {
        "grpc://e:1": EngineLoad(model="m", capacity=1, interactive_count=0, batch_count=0)
    }
    assert create_router(members).get_ready_workers("acme/model", 0, "grpc://e:1").dispatchers == ["dispatch-2"]


def test_removing_a_worker_reroutes_only_its_own_requests():
    routing_hashes = random.Random(1).sample(range(2**32), 600)

    def select_dispatchers(*extra_names):
        workers = create_router(make_pipeline_members(*extra_names)).get_ready_workers("acme/model", 0)
        return [workers.select_workers(routing_hash)[1] for routing_hash in routing_hashes]

    before = select_dispatchers("dispatch-2", "dispatch-3")
    after = select_dispatchers("dispatch-2")
    assert all(150 < before.count(f"dispatch-{number}") < 250 for number in (1, 2, 3))
    assert all(old in (new, "dispatch-3") for old, new in zip(before, after, strict=True))


def test_affinity_hash_is_equal_across_turns_of_a_resent_history():
    first_turn = [Message("system", "Be brief."), Message("user", "Hi")]
    second_turn = [*first_turn, Message("assistant", "Hello"), Message("user", "More")]
    other_session = [first_turn[0], Message("user", "Bye")]
    first, second, other = (
        compute_affinity_hash(make_request(items)) for items in (first_turn, second_turn, other_session)
    )
    assert first == second != other


def test_affinity_hash_is_equal_across_a_stored_chain():
    parent_id = generate_response_id(None)
    parent = make_request([Message("user", "Hi")], parent_id, store=True)
    child = make_request([Message("user", "More")], generate_response_id(parent_id), store=True)
    assert compute_affinity_hash(parent) == compute_affinity_hash(child)
