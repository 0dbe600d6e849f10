"""The code behind the scripts in bench/."""
