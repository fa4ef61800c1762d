"""The screen's addresses."""

from fastapi import APIRouter

router = APIRouter()
