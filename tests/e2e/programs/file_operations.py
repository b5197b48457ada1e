"""Does seeded random things to the files in the working folder, and prints all that it observes."""

import errno
import mmap
import os
import random
import shutil
import stat
import sys

chance = random.Random(int(sys.argv[1]))
ROOT = os.getcwd()


def some_path():
    path = "/".join(chance.choice("abc") for _ in range(chance.choice([1, 2, 2, 3, 3])))
    return chance.choice([path, path, f"{ROOT}/{path}", f"./{path}", f"a/../{path}"])


def write(path, mode):
    with open(path, mode) as file:
        file.write(str(chance.random()))


def read(path):
    with open(path) as file:
        return file.read()


def write_mapped(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = ord("!")


def through_descriptor(path, action):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def visit(path):
    os.chdir(path)
    try:
        return os.path.relpath(os.getcwd(), ROOT), sorted(os.listdir("."))
    finally:
        os.chdir(ROOT)


def describe(path):
    status = os.lstat(path)
    return oct(status.st_mode), status.st_size if stat.S_ISREG(status.st_mode) else None


def set_time(path):
    os.utime(path, (5, 5))
    return os.stat(path).st_mtime


OPERATIONS = {
    "write": lambda path: write(path, "w"),
    "create": lambda path: write(path, "x"),
    "append": lambda path: write(path, "a"),
    "update": lambda path: write(path, "r+"),
    "map": write_mapped,
    "read": read,
    "truncate": lambda path: os.truncate(path, 3),
    "mkdir": os.mkdir,
    "makedirs": lambda path: os.makedirs(path, exist_ok=True),
    "rmdir": os.rmdir,
    "unlink": os.unlink,
    "rmtree": lambda path: shutil.rmtree(os.path.normpath(path)) if chance.random() < 0.3 else None,
    "rename": lambda path: os.rename(path, some_path()),
    "replace": lambda path: os.replace(some_path(), path),
    "symlink": lambda path: os.symlink(chance.choice(["a", "b/c", f"{ROOT}/c"]), path),
    "chmod": lambda path: os.chmod(path, 0o750),
    "fchmod": lambda path: through_descriptor(path, lambda descriptor: os.fchmod(descriptor, 0o711)),
    "utime": set_time,
    "list": lambda path: sorted(os.listdir(path)),
    "list descriptor": lambda path: sorted(through_descriptor(path, os.listdir)),
    "chdir": visit,
    "stat": describe,
    "realpath": lambda path: os.path.relpath(os.path.realpath(path), ROOT),
}

for _ in range(400):
    name, path = chance.choice(sorted(OPERATIONS)), some_path()
    try:
        result = OPERATIONS[name](path)
    except (OSError, ValueError) as error:
        # Where several things are wrong with a rename, which one is named is the kernel's choice.
        result = "fails" if name in ("rename", "replace") else errno.errorcode.get(getattr(error, "errno", 0))
    print("seen", name, path.replace(ROOT, "ROOT"), result)
for folder, folders, files in sorted(os.walk(".")):
    print("seen", folder, [(name, describe(f"{folder}/{name}")) for name in sorted(folders + files)])
