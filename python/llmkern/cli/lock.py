from itertools import chain

from llmkern.cli.options import Cuda


def lock(cuda: Cuda = None) -> None:
    """Refresh the project's toolchain locks from conda-forge.

    Writes one file into locks/ for each CUDA version of the matrix, or for those given.

    \b
    Example:
      llmkern lock --cuda 12.9
    """
    from llmkern.project.project import Project, enclosing_root
    from llmkern.project.request import Request
    from llmkern.runtime.errors import RequestError
    from llmkern.toolchain import additions, resources

    if not (root := enclosing_root()):
        raise RequestError(
            "There is no build_matrix.toml in this folder or above it.",
            fix="Run `llmkern lock` in the project whose locks you want to refresh.",
        )
    project = Project.at(root)
    cudas = Request.parse(cuda or ()).cudas or project.matrix.rows
    added = additions.refresh(cudas) if root == resources.root() else ()
    for path, solved in chain(project.refresh_locks(cudas), added):
        megabytes = sum(package["size"] for package in solved.packages.values()) // 10**6
        print(f"{path.relative_to(project.root)}: {len(solved.packages)} packages, {megabytes} MB")
