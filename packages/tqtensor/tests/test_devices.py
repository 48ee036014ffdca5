import subprocess
import sys
from pathlib import Path


def test_on_a_second_device():
    tests = Path(__file__).with_name("on_second_device.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests], check=True)
