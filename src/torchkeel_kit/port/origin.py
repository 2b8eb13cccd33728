"""What has gone into a port, for its bill of materials."""

from pathlib import Path

import msgspec

from .. import files, provenance, toolchains
from ..build.finish import Origin
from ..provenance import inputs, source, tools
from .compiler import Compiler
from .preparation import Prepared
from .source import Source


def of(found: Source, prepared: Prepared, compiler: Compiler) -> Origin:
    chain = prepared.tools
    extras = ("python", *["cuda-libraries"] * chain.has_cuda)
    folders = [toolchains.install(name, dependencies=False) for name in extras]
    folders.append(Path(chain.compilers.variables["KEEL_LIBSTDCXX"]).parents[1])
    known: list[Path] = [*folders, *chain.includes]
    known += [chain.cuda_runtime] if chain.has_cuda else []
    # The scratch folder has the objects, and the copy of the sources.
    places = inputs.Places(
        prepared.top, compiler.scratch, chain.host, chain.compilers.prefix, known
    )
    read = inputs.in_rules(compiler.scratch.glob("*.d"), prepared.top)
    record = provenance.Record(
        [
            provenance.of_kit(),
            provenance.of_headers("torch"),
            *inputs.parts(read, places),
        ],
        [
            *tools.of_conda_folders([chain.compilers.prefix, *folders], chain.host),
            *prepared.declared.builder,
        ],
    )
    if found.origin.is_dir():
        commit = source.of_project(found.origin)
    else:
        commit = source.Source(sha256=files.sha256(found.origin))
    if found.recipe.edits:
        commit = msgspec.structs.replace(commit, modified=True)
    return Origin(record, commit, chain.architecture, chain.variables()["PATH"], chain.host)
