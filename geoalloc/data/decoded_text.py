"""The probe documents of `data=tokens`: the ids that it holds out, as text for any reference."""

from pathlib import Path
from tempfile import TemporaryDirectory

from geoalloc.data.documents import PROBE, Document, Source, digest_of, normalised
from geoalloc.data.plain_text import pieces_of
from geoalloc.data.settings import Data
from geoalloc.data.text import Text
from geoalloc.data.token_files import open_token_files, sides_of
from geoalloc.data.tokens import TokenizerSource


class DecodedText(Text):
    def __init__(self, root: Path, data: Data, source: Source, tokenizer: TokenizerSource) -> None:
        # A validation set of the user's moves the probes to the very end of the files.
        more = {"decoded_by": tokenizer.identity, "ends_in_validation": not source.validation}
        super().__init__(root, data, source, more)
        self.tokenizer, self.sources = tokenizer, tokenizer.files

    def build(self) -> None:
        from geoalloc.data.checks import require_no_other_beside
        from geoalloc.data.tokenizer import copy_pretrained, count_ids, decoded_documents

        source, data = self.source, self.data
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            end_of_text = copy_pretrained(self.tokenizer.name, self.tokenizer.commit, folder)
            if not data.trust_tokenizer:
                require_no_other_beside(folder, source, data)
            files = open_token_files(source.files, count_ids(folder), data.dtype)
            ids = sides_of(files, data, bool(source.validation)).probe[:]
            texts = decoded_documents(folder, end_of_text, ids)
        pieces = (normalised(piece) for text in texts for piece in pieces_of(iter([text]), data))
        probes = self.held_out(PROBE)
        for count, text in enumerate(filter(None, pieces), 1):
            probes.offer(Document(text, digest_of(text, data.seed), PROBE, (0, count)))
        probes.finish()
