"""Build profiler CSV files with epoch start times."""

HEADER = "Op Name,OP Type,Input Shapes,Task Start Time(us),Task Duration(us)"

EPOCH_US = 1778059616768600

STARTS = [f"{EPOCH_US + offset}.125" for offset in (3, 104, 205, 306)]


def build_csv(starts=STARTS):
    rows = [f'卷积{index},Relu,"8,{index + 1}",{start},1{index}.250' for index, start in enumerate(starts)]
    return "\n".join([HEADER, *rows, ""])


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
