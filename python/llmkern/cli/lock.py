from llmkern.cli.options import Cuda


def lock(cuda: Cuda = None) -> None:
    """Refresh the project's toolchain locks from conda-forge.

    Writes one file into locks/ for each CUDA version of the matrix, or for those given.

    \b
    Example:
      llmkern lock --cuda 12.9
    """
    from llmkern.project import plan
    from llmkern.project.project import Project
    from llmkern.project.request import Request
    from llmkern.toolchain import locks

    project = Project.here()
    toolkits = [
        plan.toolkit(project.matrix, version) for version in Request.parse(cuda or ()).cudas
    ]
    for path, solved in locks.refresh(project, toolkits or project.matrix.cuda):
        megabytes = sum(package["size"] for package in solved.packages.values()) // 10**6
        print(f"{path.relative_to(project.root)}: {len(solved.packages)} packages, {megabytes} MB")
