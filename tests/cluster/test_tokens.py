"""Text and tokens as people save them."""

import bz2
import gzip
import io
import lzma
import tarfile

import numpy as np
import pytest
from harness import Project

MODEL = {"plugin": "gpt2", "layers": 1, "heads": 2, "width": 8, "context": 8, "vocab": 256}
TEXT = "".join(f"Wiersz {i}: łąka i góry.\n" for i in range(12))
TOKENS = np.frombuffer(TEXT.encode(), np.uint8)


def job_for(project, contents, kind, name="saved", model=MODEL, **options):
    (project.folder / name).write_bytes(contents)
    return {"workers": 1, "device": "cpu", "model": model, "data": {"train": {kind: name, **options}}}


def saved_by(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def tar(file, contents):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        member = tarfile.TarInfo("corpus.txt")
        member.size = len(contents)
        archive.addfile(member, io.BytesIO(contents))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("clean"))
    return project.train(**job_for(project, TEXT.encode(), "text")).model_bytes()


SAME = {
    "a byte order mark": (TEXT.encode("utf-8-sig"), "text", {}),
    "gzip in two members": (
        gzip.compress(TEXT[:-3].encode()) + gzip.compress(TEXT[-3:].encode()),
        "text",
        {},
    ),
    "gzip with padding": (
        gzip.compress(b"W") + bytes(9) + gzip.compress(TEXT[1:].encode()) + bytes(3),
        "text",
        {},
    ),
    "UTF-16, gzipped": (gzip.compress(TEXT.encode("utf-16")), "text", {"encoding": "utf-16"}),
    "Windows' line ends": (TEXT.replace("\n", "\r\n").encode(), "text", {}),
    "old Mac line ends": (TEXT.replace("\n", "\r").encode(), "text", {}),
    "a code page": (TEXT.encode("cp1250"), "text", {"encoding": "windows-1250"}),
    "raw": (TOKENS.astype("<u2").tobytes(), "tokens", {"name": "a.bin"}),
    "raw, gzipped": (gzip.compress(TOKENS.astype("<u2").tobytes()), "tokens", {"name": "a.bin.gz"}),
    "raw bytes": (TOKENS.tobytes(), "tokens", {"dtype": "uint8"}),
    "raw uint32": (TOKENS.astype("<u4").tobytes(), "tokens", {"name": "a.bin", "dtype": "uint32"}),
    "NPY called .bin": (saved_by(np.save, TOKENS.astype(">i8")), "tokens", {"name": "a.bin"}),
    "NPY in rows": (saved_by(np.save, np.asfortranarray(TOKENS.reshape(2, -1))), "tokens", {}),
    "NPZ": (saved_by(np.savez, mask=[1], ids=TOKENS), "tokens", {"tokens_array": "ids"}),
}


@pytest.mark.parametrize("way", SAME)
def test_it_gives_the_clean_texts_result(project, clean, way):
    contents, kind, options = SAME[way]
    assert project.train(**job_for(project, contents, kind, **options)).model_bytes() == clean


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode("utf-16"), "is not text in UTF-8: line 1 has the byte 0xFF"),
        ("plain".encode("utf-16-le"), "line 1 has the byte 0x00"),
        (
            b"\n\n" + TEXT.encode("cp1250"),
            "line 3 has the byte 0xB3; save it as UTF-8, or set data.train.encoding",
        ),
        (bz2.compress(TEXT.encode()), "is compressed with bzip2"),
        (lzma.compress(TEXT.encode()), "is compressed with xz"),
        (saved_by(tar, TEXT.encode()), "is a tar archive"),
        (gzip.compress(TEXT.encode()) + b"more", "is followed by 4 bytes that are not gzip"),
        (saved_by(np.save, TOKENS), "is an NPY file"),
        (gzip.compress(TEXT.encode())[:-9], "the gzip stream is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_utf8_text_is_refused(project, contents, message):
    assert message in project.refusal(**job_for(project, contents, "text"))


def test_an_encoding_that_is_unknown_or_wrong_is_refused(project):
    for saved, given in ("utf-8", "latin1"), ("utf-16-be", "utf-16le"):
        settings = job_for(project, f"\ufeff{TEXT}".encode(saved), "text", encoding=given)
        assert "its byte order mark is another encoding's" in project.refusal(**settings)
    assert "there is no encoding 'klingon'" in project.refusal(
        **job_for(project, b"a", "text", encoding="klingon")
    )
    assert "is not text in ascii: byte 10" in project.refusal(
        **job_for(project, TEXT.encode(), "text", encoding="ascii")
    )


@pytest.mark.parametrize(
    ("tokens", "vocab", "message"),
    [
        (TOKENS.astype("<u4"), 256, "as if the tokens were uint32"),
        (TOKENS.astype(">i4"), 65536, "as if the tokens were uint32"),
        (TOKENS.astype("<i8"), 256, "as if the tokens were uint32 or int64"),
        (TOKENS.astype("<u4") * 700, 150_000, "as if the tokens were uint32"),
        (np.append(TOKENS, [-100, 100_257]).astype("<i4"), 50257, "as if the tokens were uint32"),
        (TOKENS.astype("<u4") % 4, 4, "as if the tokens were uint32"),
        (np.arange(600).astype("u1") // 2 + 9, 50257, "or tokens of uint8"),
        (TOKENS, 65536, "its bytes could all be text"),
        (TOKENS[:3], 256, "has 3 bytes, so it is not raw uint16"),
    ],
)
def test_raw_tokens_of_another_width_are_refused(project, tokens, vocab, message):
    refusal = project.refusal(
        **job_for(project, tokens.tobytes(), "tokens", "a.bin", {**MODEL, "vocab": vocab})
    )
    assert message in refusal and "set data.train.dtype" in refusal


def test_tokens_that_do_not_fit_the_model_are_refused(project):
    def refusal(tokens, **settings):
        return project.refusal(**job_for(project, saved_by(np.save, tokens), "tokens"), **settings)

    assert "token 256 is 256, out of range" in refusal(np.arange(300))
    assert "one takes a token more than" in refusal(np.arange(8))
    assert "data.normalize: is not for tokens" in refusal(TOKENS, data__normalize={"std": 255})
    assert "has a header that gives its type" in refusal(TOKENS, data__train__dtype="uint16")
    assert "the model takes tokens" in project.refusal(model=MODEL)
