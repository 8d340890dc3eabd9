from itertools import groupby

from shardwise.data import NO_LOSS, byte_tokenizer


def chat(*contents, system=None, **columns):
    """A row in which the user and the assistant take turns."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn, content in enumerate(contents):
        fields = content if isinstance(content, dict) else {"content": content}
        messages.append({"role": ("user", "assistant")[turn % 2], **fields})
    return {"messages": messages, **columns}


def documents(dataset):
    return [
        tuple(array.tolist() for array in dataset.document(index))
        for index in range(dataset.report.documents)
    ]


def shown(dataset, tokenizer=None):
    """Each document's text, with «» around what carries loss."""
    tokenizer = tokenizer or byte_tokenizer()
    texts = []
    for ids, labels in documents(dataset):
        text = ""
        for trained, run in groupby(zip(ids, labels, strict=True), lambda p: p[1] != NO_LOSS):
            part = tokenizer.decode([id_ for id_, _ in run], clean_up_tokenization_spaces=False)
            text += f"«{part}»" if trained else part
        texts.append(text)
    return texts


def texts(dataset):
    """The text of each document of the byte tokenizer, without special tokens."""
    return [bytes(id_ for id_ in ids if id_ < 256).decode() for ids, _ in documents(dataset)]
