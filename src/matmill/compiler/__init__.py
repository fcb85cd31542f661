"""From the IR to jobs: layouts, fusion, planning and memory."""
