"""Embeddings and reranking through the server agree with sentence-transformers."""

import threading

import numpy as np
import ollama
import pytest

from outrider import Embedder, OutriderError, Reranker
from tests.serving import serving

pytestmark = pytest.mark.download

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What makes the sea rise and fall?"
TEXTS = [
    "Bread needs flour, water and salt.",
    "Tides are caused by the pull of the Moon on the oceans. " * 3,
    "Naïve 漢 🙂",
    "Waves at sea come from the wind.",
]
LONG = "word " * 600


@pytest.fixture(scope="module")
def server(marked):
    with serving(EMBEDDER, RERANKER, marked, "--threads", 1, key=None, name=None) as server:
        yield server


@pytest.fixture(scope="module")
def theirs():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER).encode([*TEXTS, LONG])


def cosines(ours, theirs):
    ours = np.array(ours)
    return (
        (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    )


def test_every_route_gives_the_librarys_vectors(server, theirs):
    client = ollama.Client(server.url, trust_env=False)
    for format in ({}, {"encoding_format": "float"}):  # the client's own choice is base64
        reply = server.client.embeddings.create(model="all-MiniLM-L6-v2", input=TEXTS, **format)
        assert cosines([each.embedding for each in reply.data], theirs[:4]).min() > 0.999
    assert cosines(client.embed(EMBEDDER, [*TEXTS, LONG]).embeddings, theirs).min() > 0.999
    assert cosines([client.embeddings(EMBEDDER, TEXTS[0]).embedding], theirs[:1]) > 0.999
    (short,) = client.embed(EMBEDDER, TEXTS[0], dimensions=8).embeddings
    assert cosines([short], theirs[:1, :8]) > 0.999 and np.linalg.norm(short) == pytest.approx(1)
    assert client.show(EMBEDDER).capabilities == ["embedding"]


def test_reranking_gives_the_librarys_order(server):
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(RERANKER).rank(QUERY, TEXTS)
    body = {"model": RERANKER, "query": QUERY, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
    results = server.client.post("/rerank", body=body | {"top_n": 3}, cast_to=object)["results"]
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected[:3]]
    assert results[0]["relevance_score"] == pytest.approx(expected[0]["score"], abs=1e-3)
    assert results[0]["document"] == {"text": TEXTS[results[0]["index"]]}
    order = [each.position for each in Reranker(RERANKER).rank(QUERY, TEXTS)]
    assert order == [each["corpus_id"] for each in expected] != sorted(order)


def test_langchain_finds_the_document(server):
    from langchain_core.vectorstores import InMemoryVectorStore  # slow to import
    from langchain_ollama import OllamaEmbeddings

    store = InMemoryVectorStore.from_texts(
        TEXTS, OllamaEmbeddings(model=EMBEDDER, base_url=server.url)
    )
    assert store.similarity_search("Why are there tides?", k=1)[0].page_content == TEXTS[1]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "Text 2 has 602 tokens"),
        ("/v1/embeddings", {"input": " " * 30000 + "the end"}, "30,007 characters"),
        ("/api/embeddings", {"prompt": LONG}, "length is 256 tokens"),
        ("/api/embed", {"input": LONG, "truncate": False}, "Text 1 has 602 tokens"),
        ("/v1/rerank", {"model": RERANKER, "query": "a", "documents": [LONG]}, "reads 512"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "2,048"),
        ("/v1/embeddings", {"input": "\ud800"}, "Unicode"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "384"),
        ("/v1/embeddings", {"input": []}, "empty"),
        ("/v1/embeddings", {"model": RERANKER, "input": "a"}, "/v1/rerank"),
        ("/v1/completions", {"prompt": "a"}, "/v1/embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_with_its_cause(server, path, body, words):
    reply = server.call(path, {"model": EMBEDDER} | body)
    assert reply.status == 400 and words in reply.text


def test_a_chat_is_answered_while_a_large_job_runs(server, marked):
    def chat():
        return server.client.completions.create(model=str(marked), prompt="a", max_tokens=8)

    chat()
    job = server.send("/api/embed", {"model": EMBEDDER, "input": [LONG] * 1000})
    waiting = threading.Thread(target=job.sock.recv, args=[1], daemon=True)
    waiting.start()
    assert all(chat().choices for _ in range(3)) and waiting.is_alive()
    job.sock.shutdown(2)
    server.wait_for(lambda metrics: metrics.get("requests_total 499"))


def test_the_class_refuses_one_string_and_a_model_of_another_kind(target):
    with pytest.raises(OutriderError, match="list of strings"):
        Embedder(EMBEDDER).embed("one text")
    with pytest.raises(OutriderError, match="writes text"):
        Embedder(target)
