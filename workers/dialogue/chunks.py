"""Types are not enforced on an adapter, and a bad chunk must fail only its own response."""

from stayline import Audio, FunctionCall, InputTranscript, Text, Usage


def check_chunk(chunk: object) -> None:
    match chunk:
        case Audio():
            if not isinstance(chunk.data, bytes):
                raise TypeError(f"Audio.data must be bytes, not {type(chunk.data).__name__}")
            if len(chunk.data) % chunk.format.sample_width:
                encoding = chunk.format.encoding
                raise ValueError(f"{len(chunk.data)} bytes are not whole {encoding} samples")
            if chunk.transcript != "":
                _check_text(chunk.transcript)
        case Text() | InputTranscript():
            _check_text(chunk.text)
        case FunctionCall():
            for text in (chunk.name, chunk.arguments, chunk.call_id):
                _check_text(text)
        case Usage():
            if any(type(count) is not int for count in (chunk.input_tokens, chunk.output_tokens)):
                raise TypeError("Usage counts tokens with int")
        case _:
            raise TypeError(
                "respond yields Audio, Text, InputTranscript, FunctionCall or Usage, "
                f"not {type(chunk).__name__}"
            )


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"A chunk's text must be str, not {type(text).__name__}")
    text.encode()
