"""What the real libraries return and export, with scripted models."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.language_models import FakeListChatModel, GenericFakeChatModel
from langchain_core.load import dumps
from langchain_core.messages import AIMessage, messages_to_dict
from langchain_core.runnables import RunnableParallel, RunnablePassthrough
from langchain_core.tools import create_retriever_tool
from langchain_core.vectorstores import InMemoryVectorStore

import auditable_sdk as audit
from auditable_sdk.auditors import rag
from auditable_sdk.integrations.langchain import AuditHandler

TEXTS = {"tents": "Tents ship within 3 days.", "stoves": "Stoves burn white gas."}
QUESTION = "When do tents ship?"
ANSWER = "Tents ship within 3 days [tents]. Stoves do not burn white gas."


def retriever():
    documents = [Document(text, id=id, metadata={"source": f"{id}.md"}) for id, text in TEXTS.items()]
    return InMemoryVectorStore.from_documents(documents, DeterministicFakeEmbedding(size=8)).as_retriever()


def chain():
    model = (lambda given: str(given)) | FakeListChatModel(responses=[ANSWER])
    return RunnableParallel(context=retriever(), question=RunnablePassthrough()).assign(answer=model)


def agent():
    class Scripted(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    asks = AIMessage("", tool_calls=[{"id": "c1", "name": "search", "args": {"query": QUESTION}}])
    search = create_retriever_tool(retriever(), "search", "Search.", response_format="content_and_artifact")
    return create_agent(Scripted(messages=iter([asks, AIMessage(ANSWER)])), [search])


def check(trace):
    assert (trace.question, trace.answer) == (QUESTION, ANSWER)
    assert set(trace.retrieved) == {rag.Chunk(id, text, f"{id}.md") for id, text in TEXTS.items()}
    check_audit(rag.audit_trace(trace))


def check_audit(found):
    assert [sentence.best_chunk for sentence in found.sentences] == ["tents", "stoves"]
    assert [(finding.kind, finding.sentence) for finding in found.findings] == [("unsupported", 1)]


@pytest.fixture
def check_exports(tmp_path):
    def each(*lines):
        (tmp_path / "export.jsonl").write_text("\n".join(lines))
        traces = list(rag.read_traces(tmp_path / "export.jsonl"))
        assert len(traces) == len(lines)
        for trace in traces:
            check(trace)

    return each


def test_a_langchain_chain(check_exports):
    result = chain().invoke(QUESTION)
    check_audit(rag.audit_trace(result))
    classic = {"query": QUESTION, "result": ANSWER, "source_documents": result["context"]}
    check_exports(dumps(result), json.dumps(result, default=lambda value: value.model_dump()), dumps(classic))


def test_a_langchain_agent(check_exports):
    result = agent().invoke({"messages": [("user", QUESTION)]})
    check_audit(rag.audit_trace(result))
    check_exports(dumps(result), json.dumps({"messages": messages_to_dict(result["messages"])}))


@pytest.mark.parametrize(("make", "given"), [(chain, QUESTION), (agent, {"messages": [("user", QUESTION)]})])
def test_a_run_that_the_langchain_handler_recorded(ledger, make, given):
    with audit.run("r"):
        make().invoke(given, {"callbacks": [AuditHandler()]})
    check(rag.trace_of_run("r"))


def test_a_llamaindex_query_engine(check_exports):
    from llama_index.core import MockEmbedding, VectorStoreIndex
    from llama_index.core.evaluation import EvaluationResult
    from llama_index.core.llms import CompletionResponse, MockLLM
    from llama_index.core.schema import TextNode
    from pydantic_core import to_json

    class Scripted(MockLLM):
        def complete(self, prompt, formatted=False, **options):
            return CompletionResponse(text=ANSWER)

    nodes = [TextNode(id_=id, text=text, metadata={"file_name": f"{id}.md"}) for id, text in TEXTS.items()]
    response = VectorStoreIndex(nodes, embed_model=MockEmbedding(8)).as_query_engine(llm=Scripted()).query(QUESTION)
    check_audit(rag.audit_trace(response))
    sources = [node.to_dict() for node in response.source_nodes]
    check_exports(
        to_json({"question": QUESTION, "response": response}).decode(),
        json.dumps({"query": QUESTION, "response": str(response), "source_nodes": sources}),
    )
    evaluated = EvaluationResult(query=QUESTION, response=ANSWER, contexts=[*TEXTS.values()])
    assert rag.audit_trace(evaluated.model_dump()).score == rag.audit_trace(response).score
